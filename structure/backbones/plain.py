"""A backbone for small images."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn


def convolution(given: int, made: int) -> list[nn.Module]:
    return [nn.Conv2d(given, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU(inplace=True)]


class PlainBackbone(nn.Module):
    """Stages of two convolutions, at strides 1, 2, 4 and so on. For classifying small images.

    Args:
        channels: Of each stage.
    """

    def __init__(
        self, channels: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (16, 32, 64)
    ) -> None:
        super().__init__()
        self.channels = tuple(channels)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.MaxPool2d(2, ceil_mode=True) if index else nn.Identity(),
                *convolution(given, made),
                *convolution(made, made),
            )
            for index, (given, made) in enumerate(pairwise((3, *channels)))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
