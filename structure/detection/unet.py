"""A decoder that does all its work at stride 4 or coarser, since layers at full size are slow on a CPU."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from structure.backbones.resnet import conv
from structure.detection.decoder import Widths, upsample

STRIDE = 4


class UNetDecoder(nn.Module):
    """A decoder that merges each feature map into the next finer one, and gives only a probability map.

    Args:
        in_channels: The numbers of channels of the backbone's four feature maps.
    """

    def __init__(self, in_channels: Widths = (24, 48, 64, 96)) -> None:
        """Build a U-Net decoder for four feature maps with these numbers of channels, the finest first."""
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
        # Equal weights for the pixels of each 4 × 4 block avoid an initial checkerboard pattern. The negative
        # bias makes the initial probability of text low.
        with torch.no_grad():
            self.logits.weight.copy_(self.logits.weight[:1].clone())
            self.logits.bias.fill_(-2)

    def forward(self, features: list[Tensor], training: bool = False) -> Tensor | dict[str, Tensor]:
        """Return the text probability map, shape (N, 1, H, W), or in training `{"binary": map}`."""
        merged = features[-1]
        for level in reversed(range(len(self.mix))):
            merged = self.mix[level](features[level] + upsample(self.narrow[level](merged), 2))
        binary = pixel_shuffle(self.logits(merged), STRIDE).float().sigmoid()
        return {"binary": binary} if training else binary
