"""Modulated deformable convolution (Zhu et al., 2019): by Triton on a GPU, else by grid_sample."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, grid_sample

from structure.backbones.deformable_cuda import TRITON_WORKS, conv_by_triton

TAPS = 9


def offset_conv(channels: int, stride: int) -> nn.Conv2d:
    """Gives (dy, dx) for each tap in row order, then a mask logit for each. At zero it moves nothing."""
    layer = nn.Conv2d(channels, 3 * TAPS, 3, stride, padding=1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def deformable_conv(x: Tensor, steering: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A 3 × 3 convolution whose taps are moved and weighted by `steering`. Outside the image is zero."""
    count, _, height, width = x.shape
    rows, columns = (height - 1) // stride + 1, (width - 1) // stride + 1
    if not suits_triton(x):
        return conv_by_grid_sample(x, *offsets_and_logits(steering, count, rows, columns), weight, stride)
    if steering.shape != (count, 3 * TAPS, rows, columns):
        steering = torch.cat(offsets_and_logits(steering, count, rows, columns), dim=1)
    return conv_by_triton(x, steering, weight, stride)


def suits_triton(x: Tensor) -> bool:
    if not (TRITON_WORKS and x.is_cuda) or x.dtype == torch.float64:
        return False
    return not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export())


def offsets_and_logits(steering: Tensor, count: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    # These are whole unless the steering was computed at stride 1, as DB does. Its operator then reads
    # just the start of each buffer, and its weights were trained that way.
    offsets = steering[:, : 2 * TAPS].flatten(1)[:, : 2 * TAPS * rows * columns]
    logits = steering[:, 2 * TAPS :].flatten(1)[:, : TAPS * rows * columns]
    return offsets.reshape(count, 2 * TAPS, rows, columns), logits.reshape(count, TAPS, rows, columns)


def conv_by_grid_sample(x: Tensor, offsets: Tensor, logits: Tensor, weight: Tensor, stride: int) -> Tensor:
    count, channels, height, width = x.shape
    _, _, rows, columns = offsets.shape
    offsets = offsets.float().reshape(count, TAPS, 2, rows, columns)
    mask = logits.reshape(count, 1, TAPS * rows, columns).sigmoid()

    tap = torch.arange(TAPS, device=x.device).view(TAPS, 1, 1)
    ys = torch.arange(rows, device=x.device).view(-1, 1) * stride + tap // 3 - 1 + offsets[:, :, 0]
    xs = torch.arange(columns, device=x.device) * stride + tap % 3 - 1 + offsets[:, :, 1]
    grid = torch.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], dim=-1)
    taps = grid_sample(x.float(), grid.flatten(1, 2), align_corners=False) * mask
    return conv2d(taps.reshape(count, channels * TAPS, rows, columns), weight.flatten(1)[..., None, None])
