"""A deformable convolution in a form that exports quickly to ONNX.

torch.export takes seconds to trace the dozens of small operators that compute one layer's taps (its sampling
positions). They are therefore wrapped in one custom operator, which has a hand-written ONNX translation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from concern.extras import require
from structure.backbones.deformable import TAPS, output_size, read_taps
from structure.backbones.resnet import Block

# These are the row offsets, and then the column offsets, of the nine taps from the kernel's centre.
TAP_OFFSETS = ([tap // 3 - 1.0 for tap in range(TAPS)], [tap % 3 - 1.0 for tap in range(TAPS)])


@torch.library.custom_op("labrig::read_taps", mutates_args=())
def read_taps_operator(x: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Sample `x` for a deformable convolution, as one operator that is opaque to torch.export."""
    return read_taps(x, offset_map, stride)


@read_taps_operator.register_fake
def empty_taps(x: Tensor, offset_map: Tensor, stride: int) -> Tensor:
    """Return an empty tensor with the shape of the result of `read_taps`, which is all that tracing needs."""
    return x.new_empty(x.shape[0], x.shape[1] * TAPS, *output_size(x, stride))


def read_taps_in_onnx(x: Any, offset_map: Any, stride: int) -> Any:
    """Emit the ONNX operators for `read_taps`, which samples `x` for a 3 × 3 deformable convolution.

    `x` is (batch, channels, height, width), and the result is (batch, channels * 9, rows, columns). The batch
    size, the height and the width may be dynamic.
    """
    op = require("onnxscript").opset18
    rows, columns = ((op.Shape(x, start=axis, end=axis + 1) - 1) / stride + 1 for axis in (2, 3))

    def reshape(value: Any, *sizes: Any) -> Any:
        """Emit a Reshape to `sizes`, which are integers or ONNX values. A 0 keeps the input's size there."""
        parts = [op.Constant(value_ints=[size]) if isinstance(size, int) else size for size in sizes]
        return op.Reshape(value, op.Concat(*parts, axis=0))

    # The offsets and the mask's logits are cut from the map as `split_offset_map` cuts them.
    flat_map = op.Flatten(offset_map)
    logit_count = rows * columns * TAPS
    logits_start = op.Shape(flat_map, start=1) / 3 * 2
    offsets = reshape(op.Slice(flat_map, [0], logit_count * 2, [1]), 0, TAPS, 2, rows, columns)
    logits = op.Slice(flat_map, logits_start, logits_start + logit_count, [1])
    mask = op.Sigmoid(reshape(logits, 0, 1, -1, columns))

    def grid_coordinates(axis: int) -> Any:
        """Return GridSample's y (axis 0) or x (axis 1) of each sampling position, in the range −1 to 1.

        The shape is (batch, 9, rows, columns, 1).
        """
        side = op.Cast(op.Gather(op.Shape(x), 2 + axis), to=require("onnx").TensorProto.FLOAT)
        pixel_positions = op.Reshape(op.Range(0.0, side, float(stride)), [-1, 1] if axis == 0 else [1, -1])
        tap_offsets = op.Reshape(TAP_OFFSETS[axis], [TAPS, 1, 1])
        positions = pixel_positions + tap_offsets + op.Gather(offsets, axis, axis=2)
        return op.Unsqueeze((positions * 2.0 + 1.0) / side - 1.0, [-1])

    grid = reshape(op.Concat(grid_coordinates(1), grid_coordinates(0), axis=-1), 0, -1, columns, 2)
    taps = op.GridSample(x, grid, align_corners=0, mode="bilinear", padding_mode="zeros") * mask
    return reshape(taps, 0, x.shape[1] * TAPS, rows, columns)


ONNX_TRANSLATIONS = {torch.ops.labrig.read_taps.default: read_taps_in_onnx}


class ExportedDeformableConv(nn.Module):
    """An export-only replacement for a ResNet block's deformable `conv2` and its offset layer."""

    def __init__(self, block: Block) -> None:
        """Take over a block's deformable `conv2`, with its weight reshaped for a 1 × 1 convolution."""
        super().__init__()
        self.offset_conv = block.conv2_offset
        self.stride = block.conv2.stride[0]
        self.weight = nn.Parameter(block.conv2.weight.flatten(1)[..., None, None])

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.conv2d(read_taps_operator(x, self.offset_conv(x), self.stride), self.weight)


def replace_deformable_convs(model: nn.Module) -> None:
    """Replace the deformable convolutions of the model's ResNet with ExportedDeformableConv, in place."""
    for block in list(model.modules()):
        if isinstance(block, Block) and hasattr(block, "conv2_offset"):
            block.register_module("conv2", ExportedDeformableConv(block))
            del block.conv2_offset
