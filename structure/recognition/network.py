"""The layers that turn a line's pixels into features for each frame, which is a narrow slice of the line."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from concern.imaging.lines import FRAME_WIDTH


def conv_and_norm(inputs: int, outputs: int, stride: tuple[int, int] = (1, 1)) -> nn.Module:
    """Return a 3 × 3 convolution followed by a batch norm."""
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def zero_padding(features: Tensor, frame_mask: Tensor | None) -> Tensor:
    """Return the features of a batch of lines with zeros past the end of each line.

    A convolution then sees there what it would see if the line were alone. `frame_mask` has the shape (batch,
    frames), and is true inside each line. It is None if no line is padded.
    """
    if frame_mask is None:
        return features
    columns_per_frame = features.shape[3] // frame_mask.shape[1]
    return features * frame_mask.repeat_interleave(columns_per_frame, dim=1)[:, None, None]


class ContextBlock(nn.Module):
    """A residual block that mixes each frame with its neighbours, as in ConvNeXt (Liu et al., 2022)."""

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

    def forward(self, frames: Tensor, frame_mask: Tensor | None) -> Tensor:
        """Return the mixed frames, of shape (batch, frames, width). `frame_mask` is false on padding."""
        row = zero_padding(frames.transpose(1, 2)[:, :, None], frame_mask)
        mixed = convolve_without_dilation(self.neighbours, row) if self.training else self.neighbours(row)
        return frames + self.perceptron(mixed[:, :, 0].transpose(1, 2))


def convolve_without_dilation(layer: nn.Conv2d, row: Tensor) -> Tensor:
    """Return what a dilated layer gives for a row of shape (batch, channels, 1, length), by a plain one.

    With a dilation of n, the row is split into n rows that each hold every n-th frame. This is done because
    on a CPU the gradient of a dilated convolution takes up to eight times as long.
    """
    batch_size, channels, _, length = row.shape
    dilation = layer.dilation[1]
    padded = functional.pad(row[:, :, 0].transpose(1, 2), (0, 0, 0, -length % dilation))
    rows = padded.reshape(batch_size, -1, dilation, channels).permute(0, 3, 2, 1)
    mixed = functional.conv2d(rows, layer.weight, layer.bias, padding="same", groups=layer.groups)
    return mixed.permute(0, 3, 2, 1).reshape(batch_size, 1, -1, channels)[:, :, :length].permute(0, 3, 1, 2)


class LineNetwork(nn.Module):
    """A network that turns lines of shape (batch, 1, height, columns) into features (batch, frames, width).

    The features of a frame depend on about a dozen characters around it.
    """

    def __init__(
        self, height: int, channels: tuple[int, int, int], width: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        first, second, third = channels
        self.convolutions = nn.ModuleList(
            [
                conv_and_norm(1, first, (2, 2)),
                conv_and_norm(first, second, (2, FRAME_WIDTH // 2)),
                conv_and_norm(second, second),
                conv_and_norm(second, third, (2, 1)),
                conv_and_norm(third, third),
            ]
        )
        self.columns = nn.Sequential(nn.Linear(third * height // 8, width), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(ContextBlock(width, 1 + index, dropout) for index in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, image: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """Return the features of each frame of a batch of lines.

        `frame_counts` gives each line's length without padding. With it, a line's features are those that
        the line would have alone.
        """
        frame_mask = None
        if frame_counts is not None:
            positions = torch.arange(image.shape[3] // FRAME_WIDTH, device=image.device)
            frame_mask = positions < frame_counts[:, None]
        features = image
        for layer in self.convolutions:
            features = zero_padding(layer(features), frame_mask).relu_()
        frames = self.columns(features.permute(0, 3, 2, 1).flatten(2))
        for block in self.blocks:
            frames = block(frames, frame_mask)
        return self.norm(frames)
