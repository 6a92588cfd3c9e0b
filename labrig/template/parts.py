"""This experiment's own components. A constructor's arguments are the keys that experiment.yaml may give."""

import logging
import math

import torch
from torch import Tensor, nn


class Spirals:
    """Points on two intertwined spirals, labelled by their spiral.

    Args:
        size: The number of points.
        noise: How far they stray.
    """

    def __init__(self, size: int, noise: float = 0.03) -> None:
        # labrig seeds the global generators for each component, so this repeats from run to run.
        self.labels = torch.randint(2, (size,))
        radius = 0.15 + 0.85 * torch.rand(size)
        angle = math.pi * (3 * radius + self.labels)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + noise * torch.randn(
            size, 2
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.labels[index]


class Net(nn.Module):
    """A small perceptron.

    Args:
        width: Units in each hidden layer.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(points)


class Accuracy:
    """The share of points that get the right label."""

    def validate_measure(self, batch: list[Tensor], output: Tensor) -> Tensor:
        return output.argmax(1) == batch[1]

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, float]:
        return {"accuracy": torch.cat(raws).cpu().double().mean().item()}
