"""The settings of the representer that are tried, and the choice among their scores."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import NamedTuple, Self

from structure.detection.representer import SegDetectorRepresenter

GROWTHS = {"shrink_ratio": (0.3, 0.4, 0.5, 0.6, 0.7), "grow_ratio": (1.2, 1.5, 2.0, 2.5)}
THRESHES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
BOX_THRESHES = (0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)
NOISE = 0.003  # Two F-measures that differ by no more than this count as equally good.


class Point(NamedTuple):
    """One setting of a detector's representer. `growth_key` is `shrink_ratio` or `grow_ratio`."""

    growth_key: str
    growth: float
    thresh: float
    box_thresh: float

    @classmethod
    def of(cls, representer: SegDetectorRepresenter) -> Self:
        """Return the setting that a representer has."""
        if representer.shrink_ratio:
            return cls("shrink_ratio", representer.shrink_ratio, representer.thresh, representer.box_thresh)
        return cls("grow_ratio", representer.growth_factor, representer.thresh, representer.box_thresh)

    @property
    def arguments(self) -> dict[str, float]:
        """The setting as keys of `structure.representer`."""
        return {self.growth_key: self.growth, "thresh": self.thresh, "box_thresh": self.box_thresh}

    def apply_to(self, representer: SegDetectorRepresenter) -> SegDetectorRepresenter:
        """Return a copy of the representer that has this setting."""
        changed = copy.copy(representer)
        vars(changed).update(dict.fromkeys(GROWTHS) | self.arguments)
        return changed


@dataclass
class Grid:
    """The sorted values to try of each setting. `growths` has those of `shrink_ratio` and of `grow_ratio`."""

    growths: dict[str, list[float]]
    threshes: list[float]
    box_threshes: list[float]

    @classmethod
    def including(cls, point: Point) -> Self:
        """Return the whole grid, with the values of `point` added to it."""
        growths = {key: list(values) for key, values in GROWTHS.items()}
        growths[point.growth_key] = sorted({*growths[point.growth_key], point.growth})
        return cls(growths, sorted({*THRESHES, point.thresh}), sorted({*BOX_THRESHES, point.box_thresh}))

    def points(self) -> list[Point]:
        """Return every combination of the values."""
        return [
            Point(key, *values)
            for key, growths in self.growths.items()
            for values in product(growths, self.threshes, self.box_threshes)
        ]

    def near(self, point: Point) -> "Grid":
        """Return the part of the grid that lies within one step of `point`, for each of the settings."""
        return Grid(
            {point.growth_key: with_adjacent(point.growth, self.growths[point.growth_key])},
            with_adjacent(point.thresh, self.threshes),
            with_adjacent(point.box_thresh, self.box_threshes),
        )

    def choose(self, fmeasures: Mapping[Point, float]) -> Point:
        """Return the point with the best neighbours, among those that score within NOISE of the highest.

        Few images give a noisy score, so the middle of a plateau is safer than a lone peak. A neighbour that
        lies outside the grid, or was not scored, counts as the worst of the others. An edge would otherwise
        win for lack of the neighbours that fall away from it.
        """

        def neighbourhood_score(point: Point) -> float:
            """Return the mean F-measure of the 3 × 3 × 3 points that have this one in their middle."""
            scores = [fmeasures[near] for near in self.near(point).points() if near in fmeasures]
            return fmean(scores + [min(scores)] * (3**3 - len(scores)))

        peak = max(fmeasures.values())
        return max(
            (point for point, score in fmeasures.items() if score >= peak - NOISE), key=neighbourhood_score
        )


def with_adjacent(value: float, values: list[float]) -> list[float]:
    """Return an item of a list, with the item before it and the item after it if there are such."""
    index = values.index(value)
    return values[max(index - 1, 0) : index + 2]
