"""Densities in the plane that are known exactly."""

import math
from dataclasses import dataclass
from typing import Annotated, Protocol

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from concern.config.slots import Role


class HasLogProb(Protocol):
    def log_prob(self, points: Tensor) -> Tensor:
        """From (count, 2) to (count,). It need not be normalised."""


Density = Annotated[HasLogProb, Role("density")]


def log_normal(offsets: Tensor, spread: float = 1) -> Tensor:
    return -0.5 * (offsets / spread) ** 2 - math.log(spread * math.sqrt(2 * math.pi))


@dataclass
class SineRidge:
    """A normal density along x, with y normal about a sine of x.

    Args:
        length: The spread along x.
        thickness: The spread about the curve.
        frequency: Of the sine.
        height: Of the sine.
    """

    length: PositiveFloat = 1.5
    thickness: PositiveFloat = 0.3
    frequency: float = 1.5
    height: float = 1.5

    def log_prob(self, points: Tensor) -> Tensor:
        x, y = points.unbind(-1)
        return log_normal(x, self.length) + log_normal(
            y - self.height * (self.frequency * x).sin(), self.thickness
        )


@dataclass
class GaussianRing:
    """Equal normal modes, spaced evenly on a circle.

    Args:
        modes: Their number.
        radius: Of the circle.
        spread: Of each mode.
    """

    modes: PositiveInt = 8
    radius: PositiveFloat = 2
    spread: PositiveFloat = 0.1

    def centres(self, device: torch.device) -> Tensor:
        angles = torch.arange(self.modes, device=device) * (2 * math.pi / self.modes)
        return self.radius * torch.stack([angles.cos(), angles.sin()], 1)

    def log_prob(self, points: Tensor) -> Tensor:
        offsets = points[:, None] - self.centres(points.device)
        return log_normal(offsets, self.spread).sum(2).logsumexp(1) - math.log(self.modes)

    def sample(self, count: int, device: torch.device) -> Tensor:
        chosen = self.centres(device)[torch.randint(self.modes, (count,), device=device)]
        return chosen + self.spread * torch.randn_like(chosen)
