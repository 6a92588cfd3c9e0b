"""Finding which way up a page is.

A recogniser's confidence has no scale that holds for every model and print. But text reads far better one way
up than the other, and whatever a detector finds across a sideways page reads badly both ways.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from concern.imaging.crops import straighten_region
from experiment.tasks.detection.detector import Region
from experiment.tasks.recognition.recognizer import Recognizer
from structure.detection.shapes import Shapes

LINES_TO_CONFIRM = 3  # So many lines can confirm that a page is upright as it was given.
LINES_TO_TURN = 10  # So many lines are read before a page is turned.
LONGEST_PART = 10  # Only the start of each of those lines is read, up to this many times its height.
CLEARLY_BETTER = 1.5
FEWEST_CHARACTERS = 2  # A way up must lead by this many more characters, so that a few marks turn no page.
CONFIDENCE_POWER = 8  # A character counts as its line's confidence to this power.
FLUENT = 5  # A fluent line has so many legible characters. Slices across sideways text give a few by chance.


class TurnedPage:
    """A page that has been turned clockwise by `rotation` degrees, with the regions that were then found."""

    def __init__(self, image: np.ndarray, rotation: int, regions: list[Region]) -> None:
        self.image = image
        self.rotation = rotation
        self.regions = regions
        self.shapes = Shapes.of([region.points for region in regions])

    @property
    def is_mostly_level(self) -> bool:
        """Whether level lines make up more than half of the length of all regions."""
        return self.shapes.lengths[self.shapes.are_level_lines].sum() > self.shapes.lengths.sum() / 2

    def read_both_ways(self, recognizer: Recognizer, count: int) -> tuple[float, float]:
        """Return the legible characters in the `count` longest level lines: as they are, and upside down."""
        longest_first = np.argsort(-self.shapes.lengths, kind="stable")
        indices = longest_first[np.abs(self.shapes.angles[longest_first]) <= 45][:count]
        lines = (straighten_region(self.image, self.regions[index].points) for index in indices)
        parts = [line[:, : LONGEST_PART * len(line)] for line in lines]
        readings = recognizer.read(parts + [cv2.rotate(part, cv2.ROTATE_180) for part in parts])
        return legible_characters(readings[: len(parts)]), legible_characters(readings[len(parts) :])


def turn_upright(
    page: TurnedPage, turn_by: Callable[[int], TurnedPage], recognizer: Recognizer
) -> TurnedPage:
    """Return the page turned the way in which it reads clearly best, or else as it was given.

    `turn_by` turns the given page clockwise by some degrees, and finds its regions anew.
    """
    if page.is_mostly_level and is_settled(
        *page.read_both_ways(recognizer, LINES_TO_CONFIRM), LINES_TO_CONFIRM
    ):
        return page
    pages = {0: page}
    legible = dict(zip((0, 180), page.read_both_ways(recognizer, LINES_TO_TURN), strict=True))
    if not (page.is_mostly_level and is_settled(max(legible.values()), min(legible.values()), LINES_TO_TURN)):
        pages[90] = turn_by(90)
        legible[90], legible[270] = pages[90].read_both_ways(recognizer, LINES_TO_TURN)
    best_rotation = max(legible, key=legible.__getitem__)
    if not is_clearly_more(legible[best_rotation], legible[0]):
        return page
    # The regions are found anew, since a detector has seen little text upside down.
    return pages.get(best_rotation) or turn_by(best_rotation)


def legible_characters(readings: Sequence[tuple[str, float]]) -> float:
    """Return about how many characters of these texts were read with confidence."""
    return sum(len(text) * score**CONFIDENCE_POWER for text, score in readings)


def is_settled(characters: float, flipped_characters: float, lines: int) -> bool:
    """Return whether some lines read so well one way up, and not flipped, that the page is not sideways."""
    return characters > FLUENT * lines and is_clearly_more(characters, flipped_characters)


def is_clearly_more(characters: float, other_characters: float) -> bool:
    """Return whether one count of legible characters passes another by enough to turn a page."""
    return characters > CLEARLY_BETTER * other_characters + FEWEST_CHARACTERS
