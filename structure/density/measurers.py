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

    `ess` is the effective sample size as a fraction of the points, and `kl` is the KL divergence. Neither
    reveals a part of the target that gets no points. `log_mass` does: it is 0 if the points cover a
    normalised target, and negative if they miss a part.
    """

    main_metric = "ess"
    higher_is_better: ClassVar = {"ess": True, "kl": False, "log_mass": True}

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        """Return the log importance weight of each point in the batch."""
        return output["log_weights"].cpu().double()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        """Return three scores from the log importance weights of all batches.

        `ess` is the effective sample size as a fraction of the points, `kl` estimates the KL divergence, and
        `log_mass` is the log of the mean weight.
        """
        log_weights = torch.cat(raws)
        log_mass = log_weights.logsumexp(0) - math.log(len(log_weights))
        ess = 1 / (len(log_weights) * log_weights.softmax(0).square().sum())
        return {"ess": ess, "kl": log_mass - log_weights.mean(), "log_mass": log_mass}


@dataclass
class ModeMeasurer:
    """Score how well a model's points cover the modes of a GaussianRing.

    `near` is the fraction of points within three standard deviations of a mode, and `modes` is the number of
    modes that are covered. `coverage` is like `near`, but each mode contributes at most 1 / the number of
    modes.

    Args:
        target: The density whose modes should be covered.
        enough: A mode is covered if it gets at least this fraction of the points that an even split would
            give it.
    """

    target: GaussianRing
    enough: Fraction = 0.25

    main_metric = "coverage"
    higher_is_better: ClassVar = {"coverage": True, "modes": True, "near": True}

    def validate_measure(self, batch: Any, output: dict[str, Tensor]) -> Tensor:
        """Return the index of each point's nearest mode, or `target.modes` if no mode is near enough."""
        points = output["points"].float()
        distances, nearest = (points[:, None] - self.target.centres(points.device)).norm(dim=2).min(1)
        return nearest.where(distances <= NEAR * self.target.spread, self.target.modes).cpu()

    def gather_measure(self, raws: list[Tensor], logger: logging.Logger) -> dict[str, Tensor]:
        """Return three scores from the mode index of each point in all batches.

        `near` is the fraction of points that are near any mode. `coverage` is the same, with each mode's
        contribution capped at an even split. `modes` is the number of modes that get enough points.
        """
        mode_indices = torch.cat(raws)
        even_fraction = 1 / self.target.modes
        fractions = mode_indices.bincount(minlength=self.target.modes + 1)[:-1].double() / len(mode_indices)
        is_covered = (fractions > 0) & (fractions >= self.enough * even_fraction)
        return {
            "coverage": fractions.clamp(max=even_fraction).sum(),
            "modes": is_covered.sum(),
            "near": fractions.sum(),
        }
