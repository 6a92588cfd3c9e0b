"""Choosing an image's scale by the size of its text.

Text that is too small for a model gives thin regions or none, which says to enlarge the image. Text that is
too large gives fragments of any size, which say nothing. So the size is always sought from a coarse scale
upwards.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from experiment.tasks.detection.detector import Detector, Region
from experiment.tasks.documents.legibility import Legibility
from experiment.tasks.documents.tiling import detect_in_tiles, largest_scale
from structure.detection.shapes import Shapes, weighted_median

ORDINARY_SCALES = (0.6, 2.0)  # Between these scales, validation's resizing neither hides nor invents much.
MUCH_REDUCED = 0.25  # Below this scale, a lone region may be a whole paragraph.
MANY_LINES = 8  # So many lines are no accident.
SAME_SIZE = 1.3  # Two heights or scales within this ratio count as the same.
COARSEST_SIDE = 24  # The search starts with the shorter side at this many pixels, about one line of text.
MOST_ENLARGED = 4.0


class DetectorPass:
    """One pass of a detector over an image at one scale. It runs when its regions are first asked for.

    The results are kept by hand, since `cached_property` would make all threads wait for one lock in Python
    3.11.
    """

    def __init__(self, scale: float, detect: Callable[[], list[Region]]) -> None:
        self.scale = scale
        self.detect = detect
        self._regions: list[Region] | None = None
        self._shapes: Shapes | None = None

    @classmethod
    def at_scale(cls, detector: Detector, image: np.ndarray, scale: float) -> "DetectorPass":
        """Return a pass over the image with both sides multiplied by `scale`."""
        height, width = (max(round(side * scale), 1) for side in image.shape[:2])
        return cls(scale, partial(detect_in_tiles, detector, image, (width, height)))

    @property
    def regions(self) -> list[Region]:
        if self._regions is None:
            self._regions = self.detect()
        return self._regions

    @property
    def shapes(self) -> Shapes:
        """The lengths, thicknesses and angles of the regions."""
        if self._shapes is None:
            self._shapes = Shapes.of([region.points for region in self.regions])
        return self._shapes

    @property
    def text_height(self) -> float:
        """The typical height of the text in the image's own pixels, or 0 if the pass found none.

        Long regions count for more, so specks do not decide.
        """
        shapes = self.shapes
        # A lone upright line is more likely a whole column of text, run together.
        is_counted = ~shapes.are_lines | shapes.are_level_lines | self.has_many_lines
        if not is_counted.any():
            return 0.0
        return weighted_median(shapes.thicknesses[is_counted], shapes.lengths[is_counted])

    @property
    def seen_height(self) -> float:
        """The typical height of the text in the pixels that the model was given."""
        return self.text_height * self.scale

    @property
    def has_many_lines(self) -> bool:
        return self.shapes.are_lines.sum() >= MANY_LINES


def regions_at_best_scale(
    detector: Detector, image: np.ndarray, first_pass: DetectorPass, legibility: Legibility
) -> list[Region]:
    """Return an image's regions at a scale that suits its text.

    They are those of the first pass, at validation's scale, unless that scale does not suit the text.
    """
    if first_pass.scale > ORDINARY_SCALES[1] or first_pass.seen_height > legibility.most_usable:
        coarsest_scale = min(COARSEST_SIDE / min(image.shape[:2]), first_pass.scale)
        start = DetectorPass.at_scale(detector, image, coarsest_scale)
    elif may_hide_text(first_pass, legibility):
        start = first_pass
    else:
        return first_pass.regions
    legible_pass = enlarge_until_legible(
        detector, image, start, legibility, finest_scale=max(first_pass.scale, 1)
    )
    if not legible_pass or legibility.least <= legible_pass.text_height * first_pass.scale <= legibility.most:
        return first_pass.regions
    best_scale = legibility.best / legible_pass.text_height
    scale = min(best_scale, max(MOST_ENLARGED, first_pass.scale), largest_scale(image))
    if is_about_equal(scale, legible_pass.scale):
        return legible_pass.regions
    return DetectorPass.at_scale(detector, image, scale).regions


def may_hide_text(detector_pass: DetectorPass, legibility: Legibility) -> bool:
    """Return whether a pass reduced the image so far that its text may have been too small to find."""
    if detector_pass.scale >= ORDINARY_SCALES[0]:
        return False
    is_doubtful = detector_pass.scale < MUCH_REDUCED and not detector_pass.has_many_lines
    return detector_pass.seen_height < legibility.least or is_doubtful


def enlarge_until_legible(
    detector: Detector, image: np.ndarray, start: DetectorPass, legibility: Legibility, finest_scale: float
) -> DetectorPass | None:
    """Run the detector at ever larger scales, and return the first pass that shows the text's true height.

    A pass shows it if it finds many lines, or the same height as the pass before. The result is None if none
    does.
    """
    finest_scale = min(finest_scale, largest_scale(image))
    current = start
    earlier_height = 0.0
    while True:
        is_reliable = current.has_many_lines or is_about_equal(current.text_height, earlier_height)
        if is_reliable and current.seen_height >= legibility.least:
            return current
        # Any text would have left some trace at half of the finest scale.
        if current.scale >= (finest_scale if current.text_height else finest_scale / 2):
            return current if is_reliable else None
        is_too_small = 0 < current.seen_height < legibility.least
        step = min(max(legibility.best / current.seen_height, math.sqrt(2)), 3) if is_too_small else 2
        earlier_height = current.text_height
        current = DetectorPass.at_scale(detector, image, min(current.scale * step, finest_scale))


def is_about_equal(first: float, second: float) -> bool:
    """Return whether two heights or scales are within the ratio SAME_SIZE of each other.

    Zero equals nothing.
    """
    return max(first, second) < SAME_SIZE * min(first, second)
