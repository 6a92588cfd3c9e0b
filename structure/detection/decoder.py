"""DBNet's decoders, which turn a backbone's features into probability and threshold maps."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate

from structure.backbones.plain_layers import is_worth_rewriting
from structure.detection.attention import AttentionType, ScaleFusion
from structure.detection.heads import is_standard_head, make_head, run_heads

Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
InnerWidth = Annotated[int, Field(ge=4, multiple_of=4)]


def upsample(features: Tensor, factor: int) -> Tensor:
    """Return an (N, C, H, W) feature map upsampled by `factor`, with nearest-neighbour interpolation."""
    if not torch.compiler.is_dynamo_compiling():
        return interpolate(features, scale_factor=factor)
    # Under torch.compile, interpolate's gradient is a scatter, which is slow and non-deterministic.
    # An export keeps interpolate, which ONNX Runtime runs faster than these reshapes, and also in int8.
    pixels = features.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, factor, -1, factor, -1)
    return pixels.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def training_maps(heads: list[Any], features: Tensor) -> list[Tensor]:
    """Return each head's map of probabilities for the same features, computed in the way that trains fastest.

    The maps are float32, since k × (binary − thresh) needs full precision.
    """
    if all(is_standard_head(head) and is_worth_rewriting(head[0]) for head in heads):
        return [logits.float().sigmoid() for logits in run_heads(heads, features)]
    return [head(features).float().sigmoid() for head in heads]


class SegDetector(nn.Module):
    """DBNet's decoder: a feature pyramid, with heads for the probability map and the threshold map.

    In training it returns a dict with the probability map `binary`. If it is adaptive, the dict also has the
    threshold map `thresh`, and `thresh_binary`, which is sigmoid(k × (`binary` − `thresh`)). Outside training
    it returns the probability map alone.

    Args:
        in_channels: The numbers of channels of the backbone's four feature maps.
        inner_channels: The number of channels of the feature pyramid.
        k: The steepness of the differentiable binarization.
        bias: Give the pyramid's convolutions a bias.
        adaptive: Learn a threshold map too.
        smooth: An option of DB (the DBNet authors' project), which must be false.
        serial: Give the threshold head the probability map as a further input.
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
        """Build DBNet's feature pyramid and probability head, and with `adaptive` its threshold head too.

        `k` is the steepness of the differentiable binarization. `serial` also gives the probability map to
        the threshold head. `smooth` is accepted only for the files of DBNet's original code.
        """
        super().__init__()
        self.in_channels = tuple(in_channels)
        self.k = k
        self.serial = serial
        quarter = inner_channels // 4
        self.laterals = nn.ModuleList(nn.Conv2d(width, inner_channels, 1, bias=bias) for width in in_channels)
        self.outputs = nn.ModuleList(
            nn.Conv2d(inner_channels, quarter, 3, padding=1, bias=bias) for _ in in_channels
        )
        self.binarize = make_head(inner_channels, quarter, bias, initial_probability=0.2)
        self.thresh: nn.Sequential | None = None
        if adaptive:
            thresh_inputs = inner_channels + 1 if serial else inner_channels
            self.thresh = make_head(thresh_inputs, quarter, bias, initial_probability=0.5)

    def pyramid(self, features: list[Tensor]) -> list[Tensor]:
        """Run the feature pyramid's top-down path, and return its outputs from the coarsest to the finest.

        `features` are the backbone's maps at strides 4, 8, 16 and 32. Each is projected, and added to the
        upsampled sum of the coarser ones. Every output is upsampled to (N, inner_channels / 4, H / 4, W / 4).
        """
        maps = []
        merged = None
        for level in reversed(range(len(features))):
            lateral = self.laterals[level](features[level])
            merged = lateral if merged is None else lateral + upsample(merged, 2)
            output = self.outputs[level](merged)
            maps.append(upsample(output, 2**level) if level else output)
        return maps

    def fuse(self, maps: list[Tensor]) -> Tensor:
        """Concatenate the pyramid's maps along the channel axis. A subclass may weight them first."""
        return torch.cat(maps, dim=1)

    def forward(self, features: list[Tensor], training: bool = False) -> Tensor | dict[str, Tensor]:
        """Return the text probability map, shape (N, 1, H, W), or in training a dict of maps for the loss.

        The dict has the probability map as `binary`. An adaptive decoder adds the threshold map `thresh`, and
        their differentiable binarization `thresh_binary`.
        """
        fused = self.fuse(self.pyramid(features))
        if not training:
            return self.binarize(fused).float().sigmoid()
        if self.thresh is None:
            return {"binary": training_maps([self.binarize], fused)[0]}
        if self.serial:
            [binary] = training_maps([self.binarize], fused)
            fused = torch.cat([fused, interpolate(binary, fused.shape[2:])], dim=1)
            [thresh] = training_maps([self.thresh], fused)
        else:
            binary, thresh = training_maps([self.binarize, self.thresh], fused)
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
        """Build SegDetector from the same arguments, and add DBNet++'s attention over the scales."""
        super().__init__(in_channels, inner_channels, k, bias, adaptive, smooth, serial)
        self.fusion = ScaleFusion(inner_channels, attention_type)

    def fuse(self, maps: list[Tensor]) -> Tensor:
        """Concatenate the pyramid's maps, each multiplied by a learnt weight at each pixel."""
        return self.fusion(maps)
