"""MobileNetV3-large (Howard et al., 2019) in DB's variant, whose squeeze-excite precedes the activation."""

from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from structure.backbones.pretrained import load_weights

# This is the paper's table. A row has a block's kernel size, expanded channels and output channels, whether
# it has squeeze-excite, whether it uses hard swish, and its stride.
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
OUTPUT_LAYERS = (3, 6, 12, 16)  # These layers of `features` give the maps at strides 4, 8, 16 and 32.


def conv_and_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    """Return a convolution with Kaiming initialisation, and the batch norm that follows it."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return [layer, nn.BatchNorm2d(outputs)]


class SqueezeExcite(nn.Module):
    """A layer that scales each channel by a gate, which it computes from the means of all channels."""

    def __init__(self, width: int) -> None:
        """Build a squeeze-excite gate for `width` channels."""
        super().__init__()
        squeeze, excite = nn.Linear(width, width // 4, bias=False), nn.Linear(width // 4, width, bias=False)
        self.fc = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        """Return the feature map with each channel multiplied by its gate."""
        return x * self.fc(x.mean((2, 3)))[..., None, None]


class InvertedResidual(nn.Module):
    """MobileNet's block: a 1 × 1 expansion to `width` channels, a depthwise convolution and a projection.

    Its input is added to its output if the two have the same shape. `excite` adds a squeeze-excite layer, and
    `swish` selects hard swish instead of ReLU.
    """

    def __init__(
        self, inputs: int, kernel: int, width: int, outputs: int, excite: bool, swish: bool, stride: int
    ) -> None:
        """Build a MobileNet block that expands `inputs` channels to `width`, and projects them to `outputs`.

        `kernel` is the depthwise convolution's kernel size. `excite` adds a squeeze-excite layer, and `swish`
        selects hard swish instead of ReLU.
        """
        super().__init__()
        activation = nn.Hardswish if swish else nn.ReLU
        self.residual = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            *conv_and_norm(inputs, width, 1),
            activation(),
            *conv_and_norm(width, width, kernel, stride, groups=width),
            SqueezeExcite(width) if excite else nn.Identity(),
            activation(),
            *conv_and_norm(width, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block's convolutions, and add the input if the shape allows."""
        return x + self.conv(x) if self.residual else self.conv(x)


class mobilenet_v3_large(nn.Module):
    """MobileNetV3-large, with features of 24, 40, 112 and 960 channels.

    Args:
        pretrained: A file of weights for this variant; those on the hub are for another variant.
    """

    channels = (24, 40, 112, 960)

    def __init__(self, pretrained: Literal[False] | Path = False) -> None:
        """Build MobileNetV3-large without its classifier. `pretrained` is a file of weights, or False."""
        super().__init__()
        self.pretrained = pretrained
        inputs = [16, *(outputs for _, _, outputs, *_ in BLOCKS)]
        self.features = nn.Sequential(
            nn.Sequential(*conv_and_norm(3, 16, 3, stride=2), nn.Hardswish()),
            *(InvertedResidual(width, *block) for width, block in zip(inputs, BLOCKS, strict=False)),
            nn.Sequential(*conv_and_norm(160, 960, 1), nn.Hardswish()),
        )

    def load_pretrained(self) -> None:
        """Load the file that `pretrained` names, if any. labrig calls this unless a checkpoint is loaded."""
        if self.pretrained:
            load_weights(self, self.pretrained)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 4, 8, 16 and 32."""
        features = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in OUTPUT_LAYERS:
                features.append(x)
        return features
