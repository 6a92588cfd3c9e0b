"""The layers between a line's pixels and its frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from concern.imaging.lines import FRAME_WIDTH


def convolution(given: int, made: int, stride: tuple[int, int] = (1, 1)) -> nn.Module:
    return nn.Sequential(nn.Conv2d(given, made, 3, stride, padding=1, bias=False), nn.BatchNorm2d(made))


def without_padding(features: Tensor, inside: Tensor | None) -> Tensor:
    """Zeros past each line's end, which is what a convolution sees there if the line is alone."""
    if inside is None:
        return features
    return features * inside.repeat_interleave(features.shape[3] // inside.shape[1], dim=1)[:, None, None]


class ContextBlock(nn.Module):
    """Mixes each frame with its neighbours, as a block of ConvNeXt does (Liu et al., 2022)."""

    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.neighbours = nn.Conv2d(
            width, width, (1, 7), padding=(0, 3 * dilation), dilation=(1, dilation), groups=width
        )
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, frames: Tensor, inside: Tensor | None) -> Tensor:
        row = without_padding(frames.transpose(1, 2)[:, :, None], inside)
        mixed = undilated(self.neighbours, row) if self.training else self.neighbours(row)
        return frames + self.perceptron(mixed[:, :, 0].transpose(1, 2))


def undilated(layer: nn.Conv2d, row: Tensor) -> Tensor:
    """The layer's result, with every n-th frame dealt to a row of its own.

    On a CPU, the gradient of a dilated convolution takes up to eight times as long.
    """
    (count, channels, _, length), dilation = row.shape, layer.dilation[1]
    padded = functional.pad(row[:, :, 0].transpose(1, 2), (0, 0, 0, -length % dilation))
    rows = padded.reshape(count, -1, dilation, channels).permute(0, 3, 2, 1)
    mixed = functional.conv2d(rows, layer.weight, layer.bias, padding="same", groups=layer.groups)
    return mixed.permute(0, 3, 2, 1).reshape(count, 1, -1, channels)[:, :, :length].permute(0, 3, 1, 2)


class LineNetwork(nn.Module):
    """From (batch, 1, height, columns) to (batch, frames, width). A frame sees about a dozen characters."""

    def __init__(
        self, height: int, channels: tuple[int, int, int], width: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        first, second, third = channels
        self.convolutions = nn.ModuleList(
            [
                convolution(1, first, (2, 2)),
                convolution(first, second, (2, FRAME_WIDTH // 2)),
                convolution(second, second),
                convolution(second, third, (2, 1)),
                convolution(third, third),
            ]
        )
        self.columns = nn.Sequential(nn.Linear(third * height // 8, width), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(ContextBlock(width, 1 + index, dropout) for index in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, image: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """With `frame_counts`, each line's frames are those that it would have alone."""
        inside = None
        if frame_counts is not None:
            inside = torch.arange(image.shape[3] // FRAME_WIDTH, device=image.device) < frame_counts[:, None]
        features = image
        for layer in self.convolutions:
            features = without_padding(layer(features), inside).relu_()
        frames = self.columns(features.permute(0, 3, 2, 1).flatten(2))
        for block in self.blocks:
            frames = block(frames, inside)
        return self.norm(frames)
