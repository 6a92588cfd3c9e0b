"""Choosing an image's scale by the size of its text.

Text that is too small for a model gives thin regions or none, which says to look closer. Text that is too
large gives fragments of any size, which say nothing. So the size is always sought from a coarse scale up.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from experiment.tasks.detection.detector import Detector, Region
from experiment.tasks.documents.legibility import Legibility
from experiment.tasks.documents.tiling import detect_at, largest_scale
from structure.detection.shapes import Shapes, weighted_median

ORDINARY = (0.6, 2.0)  # between these scales, validation's resizing neither hides nor invents much
MUCH_REDUCED = 0.25  # below this, a lone region may be a whole paragraph
MANY_LINES = 8  # so many are no accident
SAME_SIZE = 1.3  # two heights within this ratio agree
COARSEST_SIDE = 24  # pixels: about one line of text
MOST_ENLARGED = 4.0


class Look:
    """What the model finds at one scale. It is run when that is first asked for."""

    def __init__(self, scale: float, detect: Callable[[], list[Region]]) -> None:
        self.scale, self.detect = scale, detect
        self.found: list[Region] | None = None
        self.measured: Shapes | None = None

    @classmethod
    def at(cls, detector: Detector, image: np.ndarray, scale: float) -> "Look":
        height, width = (max(round(side * scale), 1) for side in image.shape[:2])
        return cls(scale, partial(detect_at, detector, image, (width, height)))

    @property
    def regions(self) -> list[Region]:
        if self.found is None:
            self.found = self.detect()
        return self.found

    @property
    def shapes(self) -> Shapes:
        if self.measured is None:
            self.measured = Shapes.of([one.points for one in self.regions])
        return self.measured

    @property
    def text_height(self) -> float:
        """In the image's pixels, and 0 without text. Long regions count for more, so specks do not decide."""
        shapes = self.shapes
        # A lone upright line is more likely a whole column of text, run together.
        counted = ~shapes.are_lines | shapes.are_level_lines | self.has_many_lines
        return weighted_median(shapes.thicknesses[counted], shapes.lengths[counted]) if counted.any() else 0.0

    @property
    def seen_height(self) -> float:
        return self.text_height * self.scale

    @property
    def has_many_lines(self) -> bool:
        return self.shapes.are_lines.sum() >= MANY_LINES


def rescaled(detector: Detector, image: np.ndarray, first: Look, legible: Legibility) -> list[Region]:
    """The regions of `first`, at validation's scale, unless that does not suit the image's text."""
    if first.scale > ORDINARY[1] or first.seen_height > legible.most_usable:
        start = Look.at(detector, image, min(COARSEST_SIDE / min(image.shape[:2]), first.scale))
    elif may_hide_text(first, legible):
        start = first
    else:
        return first.regions
    look = closer_until_legible(detector, image, start, legible, finest=max(first.scale, 1))
    if not look or legible.least <= look.text_height * first.scale <= legible.most:
        return first.regions
    scale = min(legible.best / look.text_height, max(MOST_ENLARGED, first.scale), largest_scale(image))
    return (look if agree(scale, look.scale) else Look.at(detector, image, scale)).regions


def may_hide_text(look: Look, legible: Legibility) -> bool:
    is_doubtful = look.scale < MUCH_REDUCED and not look.has_many_lines
    return look.scale < ORDINARY[0] and (look.seen_height < legible.least or is_doubtful)


def closer_until_legible(
    detector: Detector, image: np.ndarray, look: Look, legible: Legibility, finest: float
) -> Look | None:
    """The first look that shows the text's true height, if any does."""
    finest, earlier_height = min(finest, largest_scale(image)), 0.0
    while True:
        is_sure = look.has_many_lines or agree(look.text_height, earlier_height)
        if is_sure and look.seen_height >= legible.least:
            return look
        # Any text would have left some trace at half of the finest scale.
        if look.scale >= (finest if look.text_height else finest / 2):
            return look if is_sure else None
        is_small = 0 < look.seen_height < legible.least
        step = min(max(legible.best / look.seen_height, math.sqrt(2)), 3) if is_small else 2
        scale, earlier_height = min(look.scale * step, finest), look.text_height
        look = Look.at(detector, image, scale)


def agree(one: float, other: float) -> bool:
    return max(one, other) < SAME_SIZE * min(one, other)
