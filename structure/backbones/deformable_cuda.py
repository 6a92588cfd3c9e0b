"""The deformable convolution's Triton kernels as operators, for autograd and torch.compile.

Only running an operator imports Triton.
"""

import os
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# Triton builds its launchers with a C compiler, which it looks for in this way.
COMPILER = os.environ.get("CC") or which("gcc") or which("clang")
TRITON_WORKS = bool(find_spec("triton") and COMPILER and not torch.version.hip)


def conv_by_triton(x: Tensor, steering: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`steering` must have the output's size. The output has the memory format of `x`."""
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    images = x.permute(0, 2, 3, 1).to(dtype).contiguous()
    taps = read_taps(images, steering.permute(0, 2, 3, 1).contiguous(), stride)
    output = linear(taps, weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
    return output if x.is_contiguous(memory_format=torch.channels_last) else output.contiguous()


@torch.library.custom_op("labrig::read_taps", mutates_args=())
def read_taps(images: Tensor, steering: Tensor, stride: int) -> Tensor:
    """From [N, H, W, C] and [N, rows, columns, 27], the moved and masked taps: [N, rows, columns, 9 × C]."""
    from structure.backbones.deformable_kernels import read

    with torch.cuda.device_of(images):
        return read(images.contiguous(), steering.contiguous(), stride)


@torch.library.custom_op("labrig::read_taps_backward", mutates_args=())
def read_taps_backward(grad: Tensor, images: Tensor, steering: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    from structure.backbones.deformable_kernels import gradients

    with torch.cuda.device_of(images):
        return gradients(grad.contiguous(), images.contiguous(), steering.contiguous(), stride)


@read_taps.register_fake
def empty_taps(images: Tensor, steering: Tensor, stride: int) -> Tensor:
    return images.new_empty(*steering.shape[:3], 9 * images.shape[3])


@read_taps_backward.register_fake
def empty_gradients(grad: Tensor, images: Tensor, steering: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    return images.new_empty(images.shape), steering.new_empty(steering.shape)


def save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    images, steering, ctx.stride = inputs
    ctx.save_for_backward(images, steering)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    images_grad, steering_grad = read_taps_backward(grad, *ctx.saved_tensors, ctx.stride)
    return images_grad, steering_grad, None


read_taps.register_autograd(backward, setup_context=save_inputs)
