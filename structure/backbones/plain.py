"""A backbone for small images."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn


def conv_norm_relu(inputs: int, outputs: int) -> list[nn.Module]:
    """Return a 3 × 3 convolution that keeps the image's size, with its batch norm and ReLU."""
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    ]


class PlainBackbone(nn.Module):
    """A backbone for classifying small images: stages of two convolutions, at strides 1, 2, 4 and so on.

    Args:
        channels: The number of channels in each stage.
    """

    def __init__(
        self, channels: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (16, 32, 64)
    ) -> None:
        """Build a stage of two convolutions for each of `channels`, with max pooling between the stages."""
        super().__init__()
        self.channels = tuple(channels)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.MaxPool2d(2, ceil_mode=True) if index else nn.Identity(),
                *conv_norm_relu(inputs, outputs),
                *conv_norm_relu(outputs, outputs),
            )
            for index, (inputs, outputs) in enumerate(pairwise((3, *channels)))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature map of each stage."""
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
