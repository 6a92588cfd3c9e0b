"""Modulated deformable convolution (Zhu et al., 2019), by Triton on a GPU and by grid_sample elsewhere."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, grid_sample

from structure.backbones.deformable_cuda import TRITON_WORKS, conv_by_triton

TAPS = 9  # A tap is one of the places that a 3 × 3 kernel reads.


def offset_conv(channels: int, stride: int) -> nn.Conv2d:
    """Return the layer that computes the offset map for a deformable convolution's input.

    The map has 27 channels: (dy, dx) for each of the nine taps in row order, and then a mask logit for each
    tap. The layer starts at zero, where no tap is moved.
    """
    layer = nn.Conv2d(channels, 3 * TAPS, 3, stride, padding=1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def deformable_conv(x: Tensor, offset_map: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Apply a 3 × 3 convolution whose taps are moved and masked by `offset_map`, as `offset_conv` gives it.

    A tap that falls outside the image reads zero.
    """
    if not can_use_triton(x):
        return conv2d(read_taps(x, offset_map, stride), weight.flatten(1)[..., None, None])
    count, (rows, columns) = x.shape[0], output_sides(x, stride)
    if offset_map.shape != (count, 3 * TAPS, rows, columns):
        offset_map = torch.cat(split_offset_map(offset_map, count, rows, columns), dim=1)
    return conv_by_triton(x, offset_map, weight, stride)


def output_sides(x: Tensor, stride: int) -> tuple[int, int]:
    """Return the rows and the columns that a padded 3 × 3 convolution with this stride makes of `x`."""
    height, width = x.shape[2:]
    return (height - 1) // stride + 1, (width - 1) // stride + 1


def can_use_triton(x: Tensor) -> bool:
    """Return whether the Triton kernels can take this input: on a GPU, not in float64, and not in a trace."""
    if not (TRITON_WORKS and x.is_cuda) or x.dtype == torch.float64:
        return False
    return not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export())


def split_offset_map(offset_map: Tensor, count: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return the offsets and the mask logits of an offset map, each with the output's rows and columns.

    The map is larger than that if it was computed at stride 1 for a strided convolution, as DB does. DB's
    operator then reads just the start of each buffer, and its weights were trained that way, so this function
    does the same.
    """
    offsets = offset_map[:, : 2 * TAPS].flatten(1)[:, : 2 * TAPS * rows * columns]
    logits = offset_map[:, 2 * TAPS :].flatten(1)[:, : TAPS * rows * columns]
    return offsets.reshape(count, 2 * TAPS, rows, columns), logits.reshape(count, TAPS, rows, columns)


def read_taps(x: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Return what the nine moved and masked taps of each output pixel read, as nine channels for each of `x`.

    A 1 × 1 convolution of the result is the deformable convolution. This works on any device.
    """
    count, channels, height, width = x.shape
    rows, columns = output_sides(x, stride)
    offsets, logits = split_offset_map(offset_map, count, rows, columns)
    offsets = offsets.float().reshape(count, TAPS, 2, rows, columns)
    mask = logits.reshape(count, 1, TAPS * rows, columns).sigmoid()

    tap = torch.arange(TAPS, device=x.device).view(TAPS, 1, 1)
    ys = torch.arange(rows, device=x.device).view(-1, 1) * stride + tap // 3 - 1 + offsets[:, :, 0]
    xs = torch.arange(columns, device=x.device) * stride + tap % 3 - 1 + offsets[:, :, 1]
    grid = torch.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], dim=-1)
    taps = grid_sample(x.float(), grid.flatten(1, 2), align_corners=False) * mask
    return taps.reshape(count, channels * TAPS, rows, columns)
