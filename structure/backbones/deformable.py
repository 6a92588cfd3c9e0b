"""Modulated deformable convolution (Zhu et al., 2019), by Triton on a GPU and by grid_sample elsewhere."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, grid_sample

from structure.backbones.deformable_cuda import TRITON_WORKS, conv_by_triton

TAPS = 9  # A tap is one of the sampling positions of a 3 × 3 kernel.


def offset_conv(channels: int, stride: int) -> nn.Conv2d:
    """Return the layer that predicts the offset map of a 3 × 3 deformable convolution from its input.

    The map has 27 channels: (dy, dx) for each of the nine kernel positions (taps) in row-major order, and
    then a mask logit for each tap. The layer is initialised to zero, so no tap is moved at first.
    """
    layer = nn.Conv2d(channels, 3 * TAPS, 3, stride, padding=1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def deformable_conv(x: Tensor, offset_map: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Apply a 3 × 3 deformable convolution, whose sampling positions are moved and weighted by `offset_map`.

    `x` is (batch, channels, height, width), `weight` is (out_channels, channels, 3, 3), and `offset_map` is
    the 27-channel output of `offset_conv`. A position outside the image reads zero.
    """
    if not can_use_triton(x):
        return conv2d(read_taps(x, offset_map, stride), weight.flatten(1)[..., None, None])
    batch_size, (rows, columns) = x.shape[0], output_size(x, stride)
    if offset_map.shape != (batch_size, 3 * TAPS, rows, columns):
        offset_map = torch.cat(split_offset_map(offset_map, batch_size, rows, columns), dim=1)
    return conv_by_triton(x, offset_map, weight, stride)


def output_size(x: Tensor, stride: int) -> tuple[int, int]:
    """Return the output height and width of a 3 × 3 convolution of `x`, with padding 1 and this stride."""
    height, width = x.shape[2:]
    return (height - 1) // stride + 1, (width - 1) // stride + 1


def can_use_triton(x: Tensor) -> bool:
    """Return whether the Triton kernels can take this input: on a GPU, not in float64, and not in a trace."""
    if not (TRITON_WORKS and x.is_cuda) or x.dtype == torch.float64:
        return False
    return not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export())


def split_offset_map(offset_map: Tensor, batch_size: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Split an offset map into offsets (batch, 18, rows, columns) and mask logits (batch, 9, rows, columns).

    `rows` and `columns` are the convolution's output size. DB (the DBNet authors' project) computes the map
    at stride 1 even for a strided convolution, so the map is larger than that. DB's operator then reads only
    the start of each flattened buffer. Its weights were trained that way, so this function does the same.
    """
    offsets = offset_map[:, : 2 * TAPS].flatten(1)[:, : 2 * TAPS * rows * columns]
    logits = offset_map[:, 2 * TAPS :].flatten(1)[:, : TAPS * rows * columns]
    return offsets.reshape(batch_size, 2 * TAPS, rows, columns), logits.reshape(
        batch_size, TAPS, rows, columns
    )


def read_taps(x: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Sample `x` at the nine moved kernel positions (taps) of each output pixel, weighted by the mask.

    `x` is (batch, channels, height, width), and the result is (batch, channels * 9, rows, columns). A 1 × 1
    convolution of the result completes the deformable convolution. This works on any device.
    """
    batch_size, channels, height, width = x.shape
    rows, columns = output_size(x, stride)
    offsets, logits = split_offset_map(offset_map, batch_size, rows, columns)
    offsets = offsets.float().reshape(batch_size, TAPS, 2, rows, columns)
    mask = logits.reshape(batch_size, 1, TAPS * rows, columns).sigmoid()

    tap = torch.arange(TAPS, device=x.device).view(TAPS, 1, 1)
    # `ys` and `xs` are (batch, 9, rows, columns), in pixels. `grid` rescales them to the range -1 to 1.
    ys = torch.arange(rows, device=x.device).view(-1, 1) * stride + tap // 3 - 1 + offsets[:, :, 0]
    xs = torch.arange(columns, device=x.device) * stride + tap % 3 - 1 + offsets[:, :, 1]
    grid = torch.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], dim=-1)
    taps = grid_sample(x.float(), grid.flatten(1, 2), align_corners=False) * mask
    return taps.reshape(batch_size, channels * TAPS, rows, columns)
