"""DBNet++'s adaptive scale fusion (Liao et al., TPAMI 2022)."""

from typing import Literal

import torch
from torch import Tensor, nn

AttentionType = Literal["scale_spatial", "scale_channel_spatial"]


def conv(inputs: int, outputs: int, kernel: int = 1) -> nn.Conv2d:
    """Return a convolution with no bias, padded to keep the size."""
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)


class ScaleFusion(nn.Module):
    """A layer that weights each of a feature pyramid's four maps, pixel by pixel, and concatenates them.

    Args:
        inner_channels: The total number of channels of the four maps.
        kind: Whether the weights come from spatial attention alone, or from channel attention too.
    """

    def __init__(self, inner_channels: int, kind: AttentionType) -> None:
        """Build DBNet++'s attention over four pyramid maps, which have `inner_channels` channels in total.

        `kind` says whether channel attention is added to the spatial attention.
        """
        super().__init__()
        width = inner_channels // 4
        self.conv = nn.Conv2d(inner_channels, width, 3, padding=1)
        self.channel_wise: nn.Module | None = None
        if kind == "scale_channel_spatial":
            hidden_width = max(inner_channels // 16, 1)
            self.channel_wise = nn.Sequential(
                nn.AdaptiveAvgPool2d(1), conv(width, hidden_width), nn.ReLU(), conv(hidden_width, width)
            )
        self.spatial_wise = nn.Sequential(conv(1, 1, 3), nn.ReLU(), conv(1, 1), nn.Sigmoid())
        self.attention_wise = nn.Sequential(conv(width, 4), nn.Sigmoid())

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Multiply each of the four maps by its per-pixel attention weight, and concatenate them.

        Each map is (N, inner_channels / 4, H, W), and the result is (N, inner_channels, H, W).
        """
        x = self.conv(torch.cat(maps, dim=1))
        if self.channel_wise:
            x = x + self.channel_wise(x).sigmoid()
        weights = self.attention_wise(x + self.spatial_wise(x.mean(1, keepdim=True)))
        weighted_maps = [weights[:, index : index + 1] * level_map for index, level_map in enumerate(maps)]
        return torch.cat(weighted_maps, dim=1)
