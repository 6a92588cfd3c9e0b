"""A normalizing flow of affine couplings (Dinh et al., 2017)."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from structure.density.densities import Density, log_normal


class Coupling(nn.Module):
    """A layer that scales and shifts one coordinate by a function of the other, and swaps the two."""

    def __init__(self, width: int) -> None:
        """Build a flow layer's MLP, which maps one coordinate to a scale and a shift via `width` units."""
        super().__init__()
        last = nn.Linear(width, 2)
        nn.init.zeros_(last.weight)  # The flow thus starts as a standard normal.
        nn.init.zeros_(last.bias)
        self.net = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed points, shape (count, 2), and the Jacobian's log-determinant for each."""
        fixed, moved = points.unbind(1)
        shift, raw_scale = self.net(fixed[:, None]).float().unbind(1)
        log_scale = raw_scale.tanh()
        return torch.stack([moved * log_scale.exp() + shift, fixed], 1), log_scale


class CouplingFlow(nn.Module):
    """A normalizing flow that learns a density from its own samples, by reverse KL divergence.

    It needs no data. Its prediction has the sampled `points` and their `log_weights`: the target's log
    density minus the flow's.

    Args:
        target: The density to learn, which has `log_prob(points)`.
        layers: The number of coupling layers.
        width: The hidden width of each coupling layer's MLP.
    """

    def __init__(self, target: Density, layers: PositiveInt = 6, width: PositiveInt = 64) -> None:
        """Build a normalizing flow for the density `target`, with `layers` MLPs of hidden `width`."""
        super().__init__()
        self.target = target
        self.couplings = nn.ModuleList(Coupling(width) for _ in range(layers))

    def forward(self, batch: int, training: bool = True) -> Any:
        """Sample `batch` points, and return the prediction, or `(loss, prediction)` in training.

        The prediction is a dict with the `points`, shape (batch, 2), and their log importance weights,
        `log_weights`. The loss is the reverse KL divergence, up to a constant.
        """
        points = torch.randn(batch, 2, device=next(self.parameters()).device)
        log_prob = log_normal(points).sum(1)
        for coupling in self.couplings:
            points, log_scale = coupling(points)
            log_prob = log_prob - log_scale
        pred = {"points": points, "log_weights": self.target.log_prob(points) - log_prob}
        return (-pred["log_weights"].mean(), pred) if training else pred
