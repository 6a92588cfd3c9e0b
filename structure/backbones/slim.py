"""A backbone small enough to train from scratch on a CPU."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from structure.backbones.resnet import BasicBlock, conv


class SlimBackbone(nn.Module):
    """A small backbone: two strided convolutions, and then one residual block for each further stride.

    Args:
        channels: The numbers of channels at strides 4, 8, 16 and 32.
    """

    def __init__(
        self, channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (16, 32, 48, 64)
    ) -> None:
        """Build a backbone of four stages, with these numbers of channels at strides 4, 8, 16 and 32."""
        super().__init__()
        self.channels = tuple(channels)
        half = (channels[0] + 1) // 2
        stem = nn.Sequential(
            *(conv(3, half, 3, stride=2), nn.BatchNorm2d(half), nn.ReLU(inplace=True)),
            *(conv(half, channels[0], 3, stride=2), nn.BatchNorm2d(channels[0]), nn.ReLU(inplace=True)),
        )
        blocks = [BasicBlock(inputs, width, stride=2) for inputs, width in pairwise(channels)]
        self.stages = nn.ModuleList([stem, *blocks])

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 4, 8, 16 and 32."""
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
