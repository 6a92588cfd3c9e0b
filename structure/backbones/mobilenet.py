"""MobileNetV3-large (Howard et al., 2019) in DB's variant, whose squeeze-excite precedes the activation."""

from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from structure.backbones.pretrained import load_into

# Kernel, expanded width, output width, squeeze-excite, hard swish, stride: the paper's table.
BLOCKS = [
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    (5, 120, 40, True, False, 1),
    (5, 120, 40, True, False, 1),
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    (3, 184, 80, False, True, 1),
    (3, 184, 80, False, True, 1),
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    (5, 960, 160, True, True, 1),
    (5, 960, 160, True, True, 1),
]
TAPPED = (3, 6, 12, 16)


def normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return [layer, nn.BatchNorm2d(outputs)]


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        squeeze, excite = nn.Linear(width, width // 4, bias=False), nn.Linear(width // 4, width, bias=False)
        self.fc = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc(x.mean((2, 3)))[..., None, None]


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, kernel: int, width: int, outputs: int, excite: bool, swish: bool, stride: int
    ) -> None:
        super().__init__()
        activation = nn.Hardswish if swish else nn.ReLU
        self.residual = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            *normed(inputs, width, 1),
            activation(),
            *normed(width, width, kernel, stride, groups=width),
            SqueezeExcite(width) if excite else nn.Identity(),
            activation(),
            *normed(width, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.residual else self.conv(x)


class mobilenet_v3_large(nn.Module):
    """MobileNetV3-large, with features of 24, 40, 112 and 960 channels.

    Args:
        pretrained: A file of weights for this variant; the hub's are for another and do not fit.
    """

    channels = (24, 40, 112, 960)

    def __init__(self, pretrained: Literal[False] | Path = False) -> None:
        super().__init__()
        self.pretrained = pretrained
        inputs = [16, *(block[2] for block in BLOCKS)]
        self.features = nn.Sequential(
            nn.Sequential(*normed(3, 16, 3, stride=2), nn.Hardswish()),
            *(InvertedResidual(width, *block) for width, block in zip(inputs, BLOCKS, strict=False)),
            nn.Sequential(*normed(160, 960, 1), nn.Hardswish()),
        )

    def load_pretrained(self) -> None:
        if self.pretrained:
            load_into(self, self.pretrained)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in TAPPED:
                features.append(x)
        return features
