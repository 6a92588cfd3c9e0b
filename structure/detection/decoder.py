"""From backbone features to probability and threshold maps."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate

from structure.detection.attention import AttentionType, ScaleFusion

Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
InnerWidth = Annotated[int, Field(ge=4, multiple_of=4)]


def head(inputs: int, width: int, bias: bool, start: float) -> nn.Sequential:
    """From stride 4 to one channel of logits at full size, which begin as a flat map near `start`."""
    upsample, output = (
        nn.ConvTranspose2d(width, width, 2, stride=2),
        nn.ConvTranspose2d(width, 1, 2, stride=2),
    )
    assert output.bias is not None
    with torch.no_grad():
        # With four random taps the map begins as a checkerboard, which takes hundreds of steps to unlearn.
        upsample.weight.copy_(upsample.weight[..., :1, :1].clone())
        output.weight.copy_(output.weight[..., :1, :1] / width**0.5)
        output.bias.fill_(math.log(start / (1 - start)))
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1, bias=bias),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        upsample,
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        output,
    )


def upsampled(features: Tensor, factor: int) -> Tensor:
    """Each pixel repeated."""
    if not torch.compiler.is_dynamo_compiling():
        return interpolate(features, scale_factor=factor)
    # Under torch.compile, interpolate's gradient is a scatter, which is slow and sums in any order.
    # An export keeps interpolate, which ONNX Runtime runs faster than these reshapes, and also in int8.
    pixels = features.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, factor, -1, factor, -1)
    return pixels.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class SegDetector(nn.Module):
    """DBNet's feature pyramid and heads.

    In training it returns `binary` and, if adaptive, `thresh` and `thresh_binary`; otherwise `binary` alone.

    Args:
        in_channels: The widths of the backbone's four features.
        inner_channels: The width of the pyramid.
        k: The steepness of the differentiable binarization.
        bias: Give the pyramid's convolutions a bias.
        adaptive: Learn a threshold map too.
        smooth: Only false is possible.
        serial: Show the threshold head the probability map.
    """

    def __init__(
        self,
        in_channels: Widths = (64, 128, 256, 512),
        inner_channels: InnerWidth = 256,
        k: PositiveFloat = 10,
        bias: bool = False,
        adaptive: bool = False,
        smooth: Literal[False] = False,
        serial: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = tuple(in_channels)
        self.k = k
        self.serial = serial
        quarter = inner_channels // 4
        self.laterals = nn.ModuleList(nn.Conv2d(width, inner_channels, 1, bias=bias) for width in in_channels)
        self.outputs = nn.ModuleList(
            nn.Conv2d(inner_channels, quarter, 3, padding=1, bias=bias) for _ in in_channels
        )
        self.binarize = head(inner_channels, quarter, bias, start=0.2)
        self.thresh = head(inner_channels + serial, quarter, bias, start=0.5) if adaptive else None

    def pyramid(self, features: list[Tensor]) -> list[Tensor]:
        """Four maps at stride 4, from the coarsest feature to the finest."""
        maps, merged = [], None
        for level in reversed(range(len(features))):
            lateral = self.laterals[level](features[level])
            merged = lateral if merged is None else lateral + upsampled(merged, 2)
            output = self.outputs[level](merged)
            maps.append(upsampled(output, 2**level) if level else output)
        return maps

    def fuse(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, dim=1)

    def forward(self, features: list[Tensor], training: bool = False) -> Tensor | dict[str, Tensor]:
        fused = self.fuse(self.pyramid(features))
        binary = self.binarize(fused).float().sigmoid()  # k × (binary − thresh) needs full precision
        if not training:
            return binary
        if self.thresh is None:
            return {"binary": binary}
        if self.serial:
            fused = torch.cat([fused, interpolate(binary, fused.shape[2:])], dim=1)
        thresh = self.thresh(fused).float().sigmoid()
        return {"binary": binary, "thresh": thresh, "thresh_binary": (self.k * (binary - thresh)).sigmoid()}


class SegSpatialScaleDetector(SegDetector):
    """DBNet++'s decoder: SegDetector, with learnt weights for the pyramid's scales.

    Args:
        attention_type: Whether the weights also attend to channels.
    """

    def __init__(
        self,
        in_channels: Widths = (64, 128, 256, 512),
        inner_channels: InnerWidth = 256,
        k: PositiveFloat = 10,
        bias: bool = False,
        adaptive: bool = False,
        smooth: Literal[False] = False,
        serial: bool = False,
        attention_type: AttentionType = "scale_spatial",
    ) -> None:
        super().__init__(in_channels, inner_channels, k, bias, adaptive, smooth, serial)
        self.fusion = ScaleFusion(inner_channels, attention_type)

    def fuse(self, maps: list[Tensor]) -> Tensor:
        return self.fusion(maps)
