"""The sizes of text that a detector can find, learnt by showing it the same words at each size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from concern.imaging.drawing import blank, font
from experiment.tasks.detection.detector import Detector
from structure.detection.shapes import Shapes

WORDS = ("Overnight", "2041.38", "HARBOUR")  # Each gets a line, which suits detectors of words and of lines.
SIZES = (8, 11, 16, 23, 32, 45, 64, 90)
HALF_STEP = 2**0.25  # This factor leads half way from one of those sizes to the next.
LEAST_OVERLAP = 0.5  # A word counts as found at this intersection over union.
# A size is good, or usable, if its overlap is at least this share of the overlap at the model's best size.
GOOD = 0.9
USABLE = 0.7


@dataclass(frozen=True)
class Legibility:
    """The heights of text that a detector finds well, as heights of regions in the model's input.

    Args:
        least: The least height at which it does well.
        best: The height in the middle of those at which it does well.
        most: The greatest height at which it does well.
        most_usable: The greatest height at which it still finds text whole.
    """

    least: float
    best: float
    most: float
    most_usable: float


def measure_legibility(detector: Detector) -> Legibility | None:
    """Return the heights of text that a detector finds well, or None if it finds printed words at no size."""
    overlaps, heights = np.array([try_size(detector, size) for size in SIZES]).T
    if overlaps.max() < LEAST_OVERLAP:
        return None
    good = np.flatnonzero(overlaps >= GOOD * overlaps.max())
    usable = np.flatnonzero(overlaps >= USABLE * overlaps.max())

    def height_above(index: int) -> float:
        return math.inf if index == len(SIZES) - 1 else heights[index] * HALF_STEP

    return Legibility(
        least=heights[good[0]] / HALF_STEP,
        best=math.sqrt(heights[good[0]] * heights[good[-1]]),
        most=height_above(good[-1]),
        most_usable=height_above(usable[-1]),
    )


def try_size(detector: Detector, size: int) -> tuple[float, float]:
    """Print the words at this size, and return the mean overlap and mean height of the regions found."""
    sheet, pen = blank(7 * size, round(1.6 * size * len(WORDS)) + size)
    word_boxes = []
    for line, word in enumerate(WORDS):
        place = (size, size * (1.3 + 1.6 * line))
        pen.text(place, word, "black", font(size), anchor="lm")
        left, top, right, bottom = pen.textbbox(place, word, font(size), anchor="lm")
        word_boxes.append((left, (top + bottom - size) / 2, right, (top + bottom + size) / 2))
    regions = detector.trace(detector.probability(np.array(sheet)), sheet.height, sheet.width)
    if not (outlines := [region.points for region in regions]):
        return 0.0, 0.0
    overlaps = box_overlaps(
        word_boxes, [(*outline.min(axis=0), *outline.max(axis=0)) for outline in outlines]
    )
    matched_outlines = [outlines[index] for index in overlaps.argmax(axis=1)]
    return float(overlaps.max(axis=1).mean()), float(Shapes.of(matched_outlines).thicknesses.mean())


def box_overlaps(
    first_boxes: Sequence[Sequence[float]], second_boxes: Sequence[Sequence[float]]
) -> np.ndarray:
    """Return the intersection over union of each first box with each second.

    A box is (left, top, right, bottom).
    """
    first = np.array(first_boxes, float)[:, None]
    second = np.array(second_boxes, float)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersections = sides.clip(0).prod(axis=2)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(axis=2) for boxes in (first, second)]
    return intersections / (areas[0] + areas[1] - intersections)
