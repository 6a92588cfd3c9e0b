"""Deformable convolution, forward and backward, over a plain one: batch 2, 256 channels, 40 × 40."""

import torch
from torch.nn.functional import conv2d

from benchmarks.harness import compare, on_one_core, timed
from structure.backbones.deformable import deformable_conv

if __name__ == "__main__":
    on_one_core()
    shapes = ((2, 256, 40, 40), (2, 27, 40, 40), (256, 256, 3, 3))
    features, steering, weight = (torch.randn(shape, requires_grad=True) for shape in shapes)
    upstream = torch.randn(shapes[0])
    compare(
        "deformable over plain",
        timed(lambda: deformable_conv(features, steering, weight, 1).backward(upstream)),
        timed(lambda: conv2d(features, weight, padding=1).backward(upstream)),
        15,
        "≤ 3",
    )
