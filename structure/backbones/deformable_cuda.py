"""The deformable convolution's Triton kernels as custom operators, for autograd and torch.compile.

Triton is imported only when an operator runs. A tap is one of the nine positions that a 3 × 3 kernel reads.
`steering` is the operators' name for the offset map, which holds for each output pixel the (dy, dx) of its
nine taps and then their nine mask logits.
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


def conv_by_triton(x: Tensor, offset_map: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Compute a 3 × 3 deformable convolution on a GPU. The output has the memory format of `x`.

    `x` is [N, C, H, W]. `offset_map` is [N, 27, output height, output width], and holds a (dy, dx) offset for
    each of the nine kernel positions, followed by their nine mask logits.
    """
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    images = x.permute(0, 2, 3, 1).to(dtype).contiguous()
    taps = read_taps(images, offset_map.permute(0, 2, 3, 1).contiguous(), stride)
    output = linear(taps, weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
    return output if x.is_contiguous(memory_format=torch.channels_last) else output.contiguous()


@torch.library.custom_op("labrig::read_taps", mutates_args=())
def read_taps(images: Tensor, steering: Tensor, stride: int) -> Tensor:
    """Sample the input at each output pixel's nine offset kernel positions (taps), and apply the masks.

    This is the im2col step of a deformable convolution. `images` is [N, H, W, C]. `steering` is the offset
    map, [N, rows, columns, 27], with the taps' offsets and mask logits. The result is
    [N, rows, columns, 9 × C].
    """
    from structure.backbones.deformable_kernels import read

    with torch.cuda.device_of(images):
        return read(images.contiguous(), steering.contiguous(), stride)


@torch.library.custom_op("labrig::read_taps_backward", mutates_args=())
def read_taps_backward(grad: Tensor, images: Tensor, steering: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the gradients of `read_taps` for `images` and the offset map `steering`."""
    from structure.backbones.deformable_kernels import gradients

    with torch.cuda.device_of(images):
        return gradients(grad.contiguous(), images.contiguous(), steering.contiguous(), stride)


@read_taps.register_fake
def empty_taps(images: Tensor, steering: Tensor, stride: int) -> Tensor:
    """Return an empty tensor with the output shape of `read_taps`, as its fake kernel for torch.compile."""
    return images.new_empty(*steering.shape[:3], 9 * images.shape[3])


@read_taps_backward.register_fake
def empty_gradients(grad: Tensor, images: Tensor, steering: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return empty tensors with the output shapes of `read_taps_backward`, for torch.compile."""
    return images.new_empty(images.shape), steering.new_empty(steering.shape)


def save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    """Keep the inputs of `read_taps` in the autograd context, for the backward pass."""
    images, steering, ctx.stride = inputs
    ctx.save_for_backward(images, steering)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    """Return the gradient for each input of `read_taps`. The stride's gradient is None."""
    images_grad, steering_grad = read_taps_backward(grad, *ctx.saved_tensors, ctx.stride)
    return images_grad, steering_grad, None


read_taps.register_autograd(backward, setup_context=save_inputs)
