"""The components of this experiment: a dataset, a model and a measurer.

They are plain Python classes. experiment.yaml names each one, and gives its constructor's arguments as keys.
"""

import logging
import math

import torch
from torch import Tensor, nn


class Spirals:
    """A dataset of points on two intertwined spirals. A point's label, 0 or 1, is its spiral.

    Args:
        size: The number of points.
        noise: How far a point strays from its spiral, as a standard deviation.
    """

    def __init__(self, size: int, noise: float = 0.03) -> None:
        # labrig seeds torch before it builds each component, so every run gets the same points.
        self.labels = torch.randint(2, (size,))
        radius = 0.15 + 0.85 * torch.rand(size)
        angle = math.pi * (3 * radius + self.labels)
        direction = torch.stack([angle.cos(), angle.sin()], dim=1)
        self.points = radius[:, None] * direction + noise * torch.randn(size, 2)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """Return one sample as (input, target). The input goes to the model and the target to the loss."""
        return self.points[index], self.labels[index]


class Net(nn.Module):
    """A small network that predicts which spiral a point lies on.

    Args:
        width: The number of units in each hidden layer.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def forward(self, points: Tensor) -> Tensor:
        """Return two logits for each point, one for each spiral."""
        return self.layers(points)


class Accuracy:
    """A measurer that scores the model by the fraction of points that get the right label.

    In a validation, labrig calls `validate_measure` for each batch, and then `gather_measure` once.
    """

    main_metric = "accuracy"  # The checkpoint `best` is the one with the best value of this score.
    higher_is_better = True

    def validate_measure(self, batch: list[Tensor], output: Tensor) -> Tensor:
        """Return, for each point of one batch, whether the model's output gives it the right label."""
        labels = batch[1]
        return output.argmax(dim=1) == labels

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, float]:
        """Return the scores by name. `raws` holds what `validate_measure` returned for each batch."""
        is_right = torch.cat(raws)
        return {"accuracy": is_right.cpu().double().mean().item()}
