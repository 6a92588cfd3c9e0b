"""The layers that turn a line's pixels into features for each frame, which is a narrow slice of the line."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from concern.imaging.lines import FRAME_WIDTH


def conv_and_norm(inputs: int, outputs: int, stride: tuple[int, int] = (1, 1)) -> nn.Module:
    """Return a 3 × 3 convolution followed by a batch norm."""
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def mask_padding(features: Tensor, frame_mask: Tensor | None) -> Tensor:
    """Return features of shape (batch, channels, height, columns) with each line's padding set to zero.

    The next convolution then sees zeros past a line's end, just as it would if the line were not padded.
    `frame_mask` is (batch, frames), where a frame is a group of columns, and is true inside each line. It is
    None if no line is padded.
    """
    if frame_mask is None:
        return features
    columns_per_frame = features.shape[3] // frame_mask.shape[1]
    return features * frame_mask.repeat_interleave(columns_per_frame, dim=1)[:, None, None]


class ContextBlock(nn.Module):
    """A residual block that mixes neighbouring time steps (frames), as in ConvNeXt (Liu et al., 2022)."""

    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        """Build a depthwise convolution over seven time steps, and an MLP, each for `width` features."""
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

    def forward(self, features: Tensor, frame_mask: Tensor | None) -> Tensor:
        """Apply a depthwise convolution along the line and an MLP, with a residual connection.

        `features` and the result are (batch, time steps, width). `frame_mask` is false on padded time steps.
        """
        row = mask_padding(features.transpose(1, 2)[:, :, None], frame_mask)
        mixed = convolve_without_dilation(self.neighbours, row) if self.training else self.neighbours(row)
        return features + self.perceptron(mixed[:, :, 0].transpose(1, 2))


def convolve_without_dilation(layer: nn.Conv2d, row: Tensor) -> Tensor:
    """Return `layer(row)` for a dilated convolution, computed with an undilated one for speed.

    `row` is (batch, channels, 1, length). With a dilation of n, it is split into n rows that each hold every
    n-th column. On a CPU, the backward pass of a dilated convolution takes up to eight times as long.
    """
    batch_size, channels, _, length = row.shape
    dilation = layer.dilation[1]
    padded = functional.pad(row[:, :, 0].transpose(1, 2), (0, 0, 0, -length % dilation))
    rows = padded.reshape(batch_size, -1, dilation, channels).permute(0, 3, 2, 1)
    mixed = functional.conv2d(rows, layer.weight, layer.bias, padding="same", groups=layer.groups)
    return mixed.permute(0, 3, 2, 1).reshape(batch_size, 1, -1, channels)[:, :, :length].permute(0, 3, 1, 2)


class LineNetwork(nn.Module):
    """A network that turns lines of shape (batch, 1, height, columns) into features (batch, frames, width).

    A frame is a time step, which covers FRAME_WIDTH columns. Its features depend on about a dozen characters
    around it.
    """

    def __init__(
        self, height: int, channels: tuple[int, int, int], width: int, layers: int, dropout: float
    ) -> None:
        """Build the convolutions for lines `height` pixels high, then `layers` blocks of `width` features."""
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
        """Map line images (batch, 1, height, columns) to features (batch, frames, width).

        A frame is a time step, which covers FRAME_WIDTH columns. `frame_counts` gives each line's length in
        frames, without padding. If it is given, the padding is masked, so that in eval mode a line's features
        do not depend on how much it was padded.
        """
        frame_mask = None
        if frame_counts is not None:
            positions = torch.arange(image.shape[3] // FRAME_WIDTH, device=image.device)
            frame_mask = positions < frame_counts[:, None]
        features = image
        for layer in self.convolutions:
            features = mask_padding(layer(features), frame_mask).relu_()
        sequence = self.columns(features.permute(0, 3, 2, 1).flatten(2))
        for block in self.blocks:
            sequence = block(sequence, frame_mask)
        return self.norm(sequence)
