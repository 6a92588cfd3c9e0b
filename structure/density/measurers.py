"""Measurers of how well a model's points follow a density."""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from concern.config.bounds import Fraction
from structure.density.densities import GaussianRing

NEAR = 3  # A point is near a mode within this many standard deviations, which hold 98.9% of the mode.


class SampleSizeMeasurer:
    """Score a model's points by their importance weights, which its prediction has as `log_weights`.

    `ess` is the effective sample size as a share of the points, and `kl` is the KL divergence. Neither shows
    a part of the target that gets no points. `log_mass` does: it is 0 if a normalised target is covered, and
    less if it is not.
    """

    main_metric = "ess"
    higher_is_better: ClassVar = {"ess": True, "kl": False, "log_mass": True}

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        """Return the log importance weight of each point in the batch."""
        return output["log_weights"].cpu().double()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        """Return `ess`, `kl` and `log_mass`, computed from the log weights of all batches."""
        log_weights = torch.cat(raws)
        log_mass = log_weights.logsumexp(0) - math.log(len(log_weights))
        ess = 1 / (len(log_weights) * log_weights.softmax(0).square().sum())
        return {"ess": ess, "kl": log_mass - log_weights.mean(), "log_mass": log_mass}


@dataclass
class ModeMeasurer:
    """Score how well a model's points cover the modes of a GaussianRing.

    `near` is the share of points within three standard deviations of a mode, and `modes` is the number of
    modes that are covered. `coverage` is like `near`, but counts no mode beyond its even share of all points.

    Args:
        target: The density whose modes should be covered.
        enough: A mode is covered if it gets this much of an even share of the points.
    """

    target: GaussianRing
    enough: Fraction = 0.25

    main_metric = "coverage"
    higher_is_better: ClassVar = {"coverage": True, "modes": True, "near": True}

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        """Return the index of the mode that each point is near, or the number of modes if it is near none."""
        points = output["points"].float()
        distances, nearest = (points[:, None] - self.target.centres(points.device)).norm(dim=2).min(1)
        return nearest.where(distances <= NEAR * self.target.spread, self.target.modes).cpu()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        """Return `coverage`, `modes` and `near`, computed from the mode indices of all batches."""
        modes = torch.cat(raws)
        even_share = 1 / self.target.modes
        shares = modes.bincount(minlength=self.target.modes + 1)[:-1].double() / len(modes)
        covered = (shares > 0) & (shares >= self.enough * even_share)
        return {"coverage": shares.clamp(max=even_share).sum(), "modes": covered.sum(), "near": shares.sum()}
