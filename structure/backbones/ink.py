"""A backbone for printed pages, which trains from scratch on a CPU."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from structure.backbones.resnet import BasicBlock

CELL = 16  # This is a cell's side in pixels. Paper and ink are measured over 3 × 3 cells.
MIN_CONTRAST = 0.2  # Without this floor, the grain of blank paper would be made as strong as ink.


def brightest_nearby(images: Tensor) -> Tensor:
    """Return the maximum of each cell of CELL × CELL pixels and its eight neighbouring cells.

    `images` is (N, C, H, W), and the result is (N, C, H / CELL, W / CELL).
    """
    return max_pool2d(max_pool2d(images, CELL), 3, stride=1, padding=1)


def ink_of(images: Tensor) -> Tensor:
    """Return (N, C, H, W) page images with their local contrast normalised, so that text is positive.

    Each pixel is compared with the brightest and the darkest values nearby. The result is near 0 on paper of
    any shade, and approaches 1 on the darkest ink nearby, even if that ink has faded.
    """
    paper, darkest = brightest_nearby(images), -brightest_nearby(-images)
    gain = 1 / ((paper - darkest).mean(1, keepdim=True) + MIN_CONTRAST)
    paper = interpolate(paper, scale_factor=CELL, mode="bilinear")
    gain = interpolate(gain, scale_factor=CELL, mode="bilinear")
    return (paper - images) * gain


class InkBackbone(nn.Module):
    """A small residual backbone that first normalises the paper's shade and the ink's contrast.

    Its first convolution goes straight to stride 4.

    Args:
        channels: The numbers of channels at strides 4, 8, 16 and 32.
    """

    def __init__(
        self, channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (24, 48, 64, 96)
    ) -> None:
        """Build a backbone of four stages, with these numbers of channels at strides 4, 8, 16 and 32."""
        super().__init__()
        self.channels = tuple(channels)
        first, second, third, fourth = channels
        stem = nn.Conv2d(3, first, 6, stride=4, padding=1, bias=False)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(stem, nn.BatchNorm2d(first), nn.ReLU(inplace=True)),
                BasicBlock(first, second, stride=2),
                nn.Sequential(BasicBlock(second, third, stride=2), BasicBlock(third, third, stride=1)),
                BasicBlock(third, fourth, stride=2),
            ]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 4, 8, 16 and 32."""
        # On a CPU, pooling is much faster in the channels-last format.
        features = [ink_of(images.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
