"""Finding which way up a page is.

A recogniser's confidence has no absolute threshold that works for every model and typeface. But text reads
far better upright than upside down, and the regions detected on a sideways page read badly both ways.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from concern.imaging.crops import straighten_region
from experiment.tasks.detection.detector import Region
from experiment.tasks.recognition.recognizer import Recognizer
from structure.detection.shapes import RegionGeometry

LINES_TO_CONFIRM = 3  # This many lines are enough to confirm that a page is already upright.
LINES_TO_TURN = 10  # This many lines are read before a page is rotated.
MAX_ASPECT_RATIO = 10  # Only the start of each of those lines is read, up to this many times its height.
CLEARLY_BETTER_RATIO = 1.5
# A rotation must also lead by this many characters, so that a few stray marks cannot rotate a page.
MIN_LEAD_CHARACTERS = 2
CONFIDENCE_POWER = 8  # Each character is weighted by its line's confidence, raised to this power.
# Real text has more legible characters per line than this. Slices across sideways text give a few by chance.
MIN_CHARACTERS_PER_LINE = 5


class TurnedPage:
    """A page image that has been rotated clockwise by `rotation` degrees, with the regions detected on it."""

    def __init__(self, image: np.ndarray, rotation: int, regions: list[Region]) -> None:
        """Store a page image, already rotated clockwise by `rotation` degrees, and the text regions on it."""
        self.image = image
        self.rotation = rotation
        self.regions = regions
        self.geometry = RegionGeometry.of([region.points for region in regions])

    @property
    def is_mostly_horizontal(self) -> bool:
        """Whether horizontal lines make up more than half of the total length of the regions."""
        return self.geometry.lengths[self.geometry.are_level_lines].sum() > self.geometry.lengths.sum() / 2

    def read_both_ways(self, recognizer: Recognizer, count: int) -> tuple[float, float]:
        """Read the `count` longest horizontal lines, both as they are and upside down.

        Return the number of confidently read characters for each of the two orientations, in that order.
        """
        longest_first = np.argsort(-self.geometry.lengths, kind="stable")
        indices = longest_first[np.abs(self.geometry.angles[longest_first]) <= 45][:count]
        lines = (straighten_region(self.image, self.regions[index].points) for index in indices)
        # Only the start of each line is read, to save time.
        parts = [line[:, : MAX_ASPECT_RATIO * len(line)] for line in lines]
        readings = recognizer.read(parts + [cv2.rotate(part, cv2.ROTATE_180) for part in parts])
        return legible_characters(readings[: len(parts)]), legible_characters(readings[len(parts) :])


def turn_upright(
    page: TurnedPage, turn_by: Callable[[int], TurnedPage], recognizer: Recognizer
) -> TurnedPage:
    """Return the page in the rotation in which the recogniser reads it clearly best, or else unchanged.

    `turn_by(degrees)` rotates the original page clockwise and detects its regions again. A few lines are read
    first, so that a page that is already upright costs little.
    """
    if page.is_mostly_horizontal and is_clearly_upright(
        *page.read_both_ways(recognizer, LINES_TO_CONFIRM), LINES_TO_CONFIRM
    ):
        return page
    pages = {0: page}
    legible = dict(zip((0, 180), page.read_both_ways(recognizer, LINES_TO_TURN), strict=True))
    if not (
        page.is_mostly_horizontal
        and is_clearly_upright(max(legible.values()), min(legible.values()), LINES_TO_TURN)
    ):
        pages[90] = turn_by(90)
        legible[90], legible[270] = pages[90].read_both_ways(recognizer, LINES_TO_TURN)
    best_rotation = max(legible, key=legible.__getitem__)
    if not is_clearly_more(legible[best_rotation], legible[0]):
        return page
    # The regions are detected again, since a detector has seen little upside-down text in training.
    return pages.get(best_rotation) or turn_by(best_rotation)


def legible_characters(readings: Sequence[tuple[str, float]]) -> float:
    """Return about how many characters of these texts were read with confidence."""
    return sum(len(text) * score**CONFIDENCE_POWER for text, score in readings)


def is_clearly_upright(characters: float, flipped_characters: float, line_count: int) -> bool:
    """Return whether some lines read well as they are, and clearly worse upside down.

    If so, the page is not sideways. The first two arguments count the confidently read characters in each
    orientation. `line_count` is the number of lines that were asked for.
    """
    return characters > MIN_CHARACTERS_PER_LINE * line_count and is_clearly_more(
        characters, flipped_characters
    )


def is_clearly_more(characters: float, other_characters: float) -> bool:
    """Return whether one count of legible characters exceeds another by enough to justify rotating a page."""
    return characters > CLEARLY_BETTER_RATIO * other_characters + MIN_LEAD_CHARACTERS
