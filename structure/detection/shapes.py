"""The sizes and directions of regions."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

LINE = 3  # a region this many times as long as it is thick shows which way its text runs


class Shapes(NamedTuple):
    """Of each region's smallest rectangle."""

    lengths: np.ndarray
    thicknesses: np.ndarray
    angles: np.ndarray  # of the long side: degrees clockwise, from -90 to 90

    @classmethod
    def of(cls, regions: Sequence[np.ndarray]) -> "Shapes":
        rectangles = (cv2.minAreaRect(np.asarray(one, np.float32)) for one in regions)
        along, across, angles = np.reshape([(*sides, angle) for _, sides, angle in rectangles], (-1, 3)).T
        angles = np.where(along >= across, angles, angles + 90)
        return cls(np.maximum(along, across), np.minimum(along, across), (angles + 90) % 180 - 90)

    @property
    def are_lines(self) -> np.ndarray:
        return self.lengths > LINE * self.thicknesses

    @property
    def are_level_lines(self) -> np.ndarray:
        return self.are_lines & (np.abs(self.angles) <= 45)


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(totals, totals[-1] / 2)])
