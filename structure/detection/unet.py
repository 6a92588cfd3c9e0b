"""A decoder that does all its work at stride 4 or coarser, since layers at full size are slow on a CPU."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from structure.backbones.resnet import conv
from structure.detection.decoder import Widths, upsample

STRIDE = 4


class UNetDecoder(nn.Module):
    """A decoder that merges each feature into the next finer one, and gives only a probability map.

    Args:
        in_channels: The widths of the backbone's four features.
    """

    def __init__(self, in_channels: Widths = (24, 48, 64, 96)) -> None:
        super().__init__()
        self.in_channels = tuple(in_channels)
        self.narrow = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1, bias=False) for fine, coarse in pairwise(in_channels)
        )
        self.mix = nn.ModuleList(
            nn.Sequential(conv(width, width, 3), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
            for width in in_channels[:-1]
        )
        self.logits = nn.Conv2d(in_channels[0], STRIDE**2, 1)
        assert self.logits.bias is not None
        # With equal weights for the pixels of a cell, the map begins with no checkerboard and little text.
        with torch.no_grad():
            self.logits.weight.copy_(self.logits.weight[:1].clone())
            self.logits.bias.fill_(-2)

    def forward(self, features: list[Tensor], training: bool = False) -> Tensor | dict[str, Tensor]:
        """Return the probability map, which in training is the value of `binary` in a dict."""
        merged = features[-1]
        for level in reversed(range(len(self.mix))):
            merged = self.mix[level](features[level] + upsample(self.narrow[level](merged), 2))
        binary = pixel_shuffle(self.logits(merged), STRIDE).float().sigmoid()
        return {"binary": binary} if training else binary
