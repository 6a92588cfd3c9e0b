"""The sizes and directions of regions."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

# A region that is this many times as long as it is thick shows which way its text runs.
LINE_ASPECT_RATIO = 3


class RegionGeometry(NamedTuple):
    """The size and direction of the smallest rotated rectangle around each of a page's regions.

    Args:
        lengths: The long side of each rectangle.
        thicknesses: The short side of each rectangle.
        angles: The direction of each long side, in degrees clockwise from -90 to 90.
    """

    lengths: np.ndarray
    thicknesses: np.ndarray
    angles: np.ndarray

    @classmethod
    def of(cls, regions: Sequence[np.ndarray]) -> "RegionGeometry":
        """Measure the smallest rotated rectangle around each region, which is an array of (x, y) points."""
        rectangles = (cv2.minAreaRect(np.asarray(region, np.float32)) for region in regions)
        widths, heights, angles = np.reshape([(*sides, angle) for _, sides, angle in rectangles], (-1, 3)).T
        angles = np.where(widths >= heights, angles, angles + 90)
        return cls(np.maximum(widths, heights), np.minimum(widths, heights), (angles + 90) % 180 - 90)

    @property
    def are_lines(self) -> np.ndarray:
        """A mask of the regions that are long enough to show which way their text runs."""
        return self.lengths > LINE_ASPECT_RATIO * self.thicknesses

    @property
    def are_level_lines(self) -> np.ndarray:
        """A mask of the regions that are long, and lie within 45 degrees of the horizontal."""
        return self.are_lines & (np.abs(self.angles) <= 45)


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the smallest value such that the values up to it have at least half of the total weight."""
    order = np.argsort(values)
    running_weights = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(running_weights, running_weights[-1] / 2)])
