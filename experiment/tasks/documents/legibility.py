"""The sizes of text that a model can find, learnt by showing it the same words at each size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from concern.imaging.drawing import blank, font
from experiment.tasks.detection.detector import Detector
from structure.detection.shapes import Shapes

WORDS = ("Overnight", "2041.38", "HARBOUR")  # one to a line, which suits detectors of words and of lines
SIZES = (8, 11, 16, 23, 32, 45, 64, 90)
HALF_STEP = 2**0.25  # between two of those sizes
MATCH = 0.5  # the overlap at which a region counts as found
GOOD, USABLE = 0.9, 0.7  # shares of the overlap at the model's best size


@dataclass(frozen=True)
class Legibility:
    """Heights of the model's regions, in the pixels that it is given."""

    least: float  # it does well from here
    best: float
    most: float  # to here
    most_usable: float

    @classmethod
    def of(cls, detector: Detector) -> "Legibility | None":
        """None for a model that finds print at no size."""
        overlaps, heights = np.array([try_size(detector, size) for size in SIZES]).T
        if overlaps.max() < MATCH:
            return None
        good, usable = (np.flatnonzero(overlaps >= share * overlaps.max()) for share in (GOOD, USABLE))
        most, most_usable = (
            math.inf if fitting[-1] == len(SIZES) - 1 else heights[fitting[-1]] * HALF_STEP
            for fitting in (good, usable)
        )
        best = math.sqrt(heights[good[0]] * heights[good[-1]])
        return cls(heights[good[0]] / HALF_STEP, best, most, most_usable)


def try_size(detector: Detector, size: int) -> tuple[float, float]:
    """How well the model's regions overlap words of this size, and how high they are."""
    sheet, pen = blank(7 * size, round(1.6 * size * len(WORDS)) + size)
    words = []
    for line, word in enumerate(WORDS):
        place = (size, size * (1.3 + 1.6 * line))
        pen.text(place, word, "black", font(size), anchor="lm")
        left, top, right, bottom = pen.textbbox(place, word, font(size), anchor="lm")
        words.append((left, (top + bottom - size) / 2, right, (top + bottom + size) / 2))
    found = detector.trace(detector.probability(np.array(sheet)), sheet.height, sheet.width)
    if not (regions := [one.points for one in found]):
        return 0.0, 0.0
    overlaps = box_overlaps(words, [(*one.min(axis=0), *one.max(axis=0)) for one in regions])
    matched = [regions[index] for index in overlaps.argmax(axis=1)]
    return float(overlaps.max(axis=1).mean()), float(Shapes.of(matched).thicknesses.mean())


def box_overlaps(ones: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> np.ndarray:
    """Intersection over union, for each pair of boxes given as left, top, right and bottom."""
    one, other = np.array(ones, float)[:, None], np.array(others, float)[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(axis=2)
    areas = [(box[..., 2:] - box[..., :2]).prod(axis=2) for box in (one, other)]
    return shared / (areas[0] + areas[1] - shared)
