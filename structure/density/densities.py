"""Densities in the plane that are known exactly."""

import math
from dataclasses import dataclass
from typing import Annotated, Protocol

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from concern.config.markers import Role


class HasLogProb(Protocol):
    """A density in the plane."""

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the log density, shape (count,), of points of shape (count, 2). It may be unnormalised."""


Density = Annotated[HasLogProb, Role("density")]


def log_normal(offsets: Tensor, spread: float = 1) -> Tensor:
    """Return the log density of a normal distribution with the standard deviation `spread`.

    `offsets` are the distances from its mean.
    """
    return -0.5 * (offsets / spread) ** 2 - math.log(spread * math.sqrt(2 * math.pi))


@dataclass
class SineRidge:
    """A ridge along a sine curve: x is normally distributed, and y is normal around a sine of x.

    Args:
        length: The standard deviation along x.
        thickness: The standard deviation of y about the curve.
        frequency: The sine's angular frequency.
        height: The sine's amplitude.
    """

    length: PositiveFloat = 1.5
    thickness: PositiveFloat = 0.3
    frequency: float = 1.5
    height: float = 1.5

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the log density at each point of a tensor of shape (count, 2)."""
        x, y = points.unbind(-1)
        curve = self.height * (self.frequency * x).sin()
        return log_normal(x, self.length) + log_normal(y - curve, self.thickness)


@dataclass
class GaussianRing:
    """A mixture of equally weighted Gaussians, whose modes are spaced evenly on a circle.

    Args:
        modes: The number of modes.
        radius: The circle's radius.
        spread: The standard deviation of each mode.
    """

    modes: PositiveInt = 8
    radius: PositiveFloat = 2
    spread: PositiveFloat = 0.1

    def centres(self, device: torch.device) -> Tensor:
        """Return the centre of each mode, as a tensor of shape (modes, 2)."""
        angles = torch.arange(self.modes, device=device) * (2 * math.pi / self.modes)
        return self.radius * torch.stack([angles.cos(), angles.sin()], 1)

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the mixture's log density at each point of a tensor of shape (count, 2)."""
        offsets = points[:, None] - self.centres(points.device)
        return log_normal(offsets, self.spread).sum(2).logsumexp(1) - math.log(self.modes)

    def sample(self, count: int, device: torch.device) -> Tensor:
        """Sample `count` points from the density, as a tensor of shape (count, 2)."""
        centres = self.centres(device)[torch.randint(self.modes, (count,), device=device)]
        return centres + self.spread * torch.randn_like(centres)
