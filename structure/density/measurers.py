"""How well drawn points stand for a density."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from concern.config.bounds import Fraction
from structure.density.densities import GaussianRing

NEAR = 3  # spreads, which hold 98.9% of a mode


class SampleSizeMeasurer:
    """From `log_weights`: `ess`, the effective sample size as a share of the points, and the divergence `kl`.

    Neither sees a part of the target that gets no points. `log_mass` does: it is 0 if a normalised target is
    covered, and less if not.
    """

    main_metric = "ess"

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        return output["log_weights"].cpu().double()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        weights = torch.cat(raws)
        log_mass = weights.logsumexp(0) - math.log(len(weights))
        ess = 1 / (len(weights) * weights.softmax(0).square().sum())
        return {"ess": ess, "kl": log_mass - weights.mean(), "log_mass": log_mass}


@dataclass
class ModeMeasurer:
    """`modes` counts those that are covered, and `near` is the share of points within three spreads of one.

    `coverage` is the share of points that are near a mode and not beyond its even share of all points.

    Args:
        target: The modes.
        enough: A mode is covered if it gets this much of an even share.
    """

    target: GaussianRing
    enough: Fraction = 0.25

    main_metric = "coverage"

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        """The mode of each point, or one past the last for a point near none."""
        points = output["points"].float()
        distances, nearest = (points[:, None] - self.target.centres(points.device)).norm(dim=2).min(1)
        return nearest.where(distances <= NEAR * self.target.spread, self.target.modes).cpu()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        modes, even = torch.cat(raws), 1 / self.target.modes
        shares = modes.bincount(minlength=self.target.modes + 1)[:-1].double() / len(modes)
        covered = (shares > 0) & (shares >= self.enough * even)
        return {"coverage": shares.clamp(max=even).sum(), "modes": covered.sum(), "near": shares.sum()}
