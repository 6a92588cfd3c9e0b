"""A normalizing flow of affine couplings (Dinh et al., 2017)."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from structure.density.densities import Density, log_normal


class Coupling(nn.Module):
    """Scales and shifts one coordinate by a function of the other, and swaps the two."""

    def __init__(self, width: int) -> None:
        super().__init__()
        last = nn.Linear(width, 2)
        nn.init.zeros_(last.weight)  # so the flow starts as a standard normal
        nn.init.zeros_(last.bias)
        self.net = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        kept, moved = points.unbind(1)
        shift, unbounded = self.net(kept[:, None]).float().unbind(1)
        log_scale = unbounded.tanh()
        return torch.stack([moved * log_scale.exp() + shift, kept], 1), log_scale


class CouplingFlow(nn.Module):
    """Learns a density from its own draws, by the reverse KL divergence, so it needs no data.

    Its prediction has the `points` and their `log_weights`: the target's log density less its own.

    Args:
        target: Has `log_prob(points)`.
        layers: Couplings.
        width: Of each coupling's perceptron.
    """

    def __init__(self, target: Density, layers: PositiveInt = 6, width: PositiveInt = 64) -> None:
        super().__init__()
        self.target = target
        self.couplings = nn.ModuleList(Coupling(width) for _ in range(layers))

    def forward(self, batch: int, training: bool = True) -> Any:
        points = torch.randn(batch, 2, device=next(self.parameters()).device)
        log_prob = log_normal(points).sum(1)
        for coupling in self.couplings:
            points, log_scale = coupling(points)
            log_prob = log_prob - log_scale
        pred = {"points": points, "log_weights": self.target.log_prob(points) - log_prob}
        return (-pred["log_weights"].mean(), pred) if training else pred
