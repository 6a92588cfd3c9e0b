"""DBNet++'s adaptive scale fusion (Liao et al., TPAMI 2022)."""

from typing import Literal

import torch
from torch import Tensor, nn

AttentionType = Literal["scale_spatial", "scale_channel_spatial"]


def conv(inputs: int, outputs: int, kernel: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)


class ScaleFusion(nn.Module):
    """Weights each of the pyramid's four maps, pixel by pixel, and concatenates them."""

    def __init__(self, inner_channels: int, kind: AttentionType) -> None:
        super().__init__()
        width, narrow = inner_channels // 4, max(inner_channels // 16, 1)
        self.conv = nn.Conv2d(inner_channels, width, 3, padding=1)
        self.channel_wise: nn.Module | None = None
        if kind == "scale_channel_spatial":
            pool = nn.AdaptiveAvgPool2d(1)
            self.channel_wise = nn.Sequential(pool, conv(width, narrow), nn.ReLU(), conv(narrow, width))
        self.spatial_wise = nn.Sequential(conv(1, 1, 3), nn.ReLU(), conv(1, 1), nn.Sigmoid())
        self.attention_wise = nn.Sequential(conv(width, 4), nn.Sigmoid())

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = self.conv(torch.cat(maps, dim=1))
        if self.channel_wise:
            x = x + self.channel_wise(x).sigmoid()
        weights = self.attention_wise(x + self.spatial_wise(x.mean(1, keepdim=True)))
        return torch.cat([weights[:, index : index + 1] * one for index, one in enumerate(maps)], dim=1)
