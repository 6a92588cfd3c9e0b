"""Finding which way up a page is.

A recogniser's confidence has no scale that holds for every model and print. But text reads far better one
way up than the other, and whatever a detector finds across a sideways page reads badly both ways.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from concern.imaging.crops import straightened
from experiment.tasks.detection.detector import Region
from structure.detection.shapes import Shapes

if TYPE_CHECKING:
    from experiment.tasks.recognition.recognizer import Recognizer

GLANCE, SAMPLE = 3, 10  # the lines that confirm a page as it is, and that may turn it
LONGEST_PART = 10  # of such a line, in its heights
CLEARLY_BETTER = 1.5
FEWEST_CHARACTERS = 2  # on top of that, so that a few marks turn no page
SURENESS = 8  # the power of the confidence by which a character counts
FLUENT = 5  # legible characters in a line. Slices across sideways text give a few by chance


@dataclass
class View:
    """A page that is turned clockwise by `rotation` degrees, with the regions that are found on it so."""

    image: np.ndarray
    rotation: int
    regions: list[Region]

    def __post_init__(self) -> None:
        self.shapes = Shapes.of([one.points for one in self.regions])

    @property
    def is_mostly_level(self) -> bool:
        return self.shapes.lengths[self.shapes.are_level_lines].sum() > self.shapes.lengths.sum() / 2

    def legible_both_ways(self, recognizer: "Recognizer", count: int) -> tuple[float, float]:
        """How much of its longest level lines can be read as they are, and upside down."""
        longest = np.argsort(-self.shapes.lengths, kind="stable")
        chosen = longest[np.abs(self.shapes.angles[longest]) <= 45][:count]
        lines = (straightened(self.image, self.regions[index].points) for index in chosen)
        parts = [line[:, : LONGEST_PART * len(line)] for line in lines]
        readings = recognizer.read(parts + [cv2.rotate(part, cv2.ROTATE_180) for part in parts])
        return legible(readings[: len(parts)]), legible(readings[len(parts) :])


def upright_view(given: View, view_at: Callable[[int], View], recognizer: "Recognizer") -> View:
    """A page stays as it is given, unless it reads clearly better another way."""
    if given.is_mostly_level and settles(*given.legible_both_ways(recognizer, GLANCE), GLANCE):
        return given
    views = {0: given}
    amounts = dict(zip((0, 180), given.legible_both_ways(recognizer, SAMPLE), strict=True))
    if not (given.is_mostly_level and settles(max(amounts.values()), min(amounts.values()), SAMPLE)):
        views[90] = view_at(90)
        amounts[90], amounts[270] = views[90].legible_both_ways(recognizer, SAMPLE)
    best = max(amounts, key=amounts.__getitem__)
    if not is_clearly_more(amounts[best], amounts[0]):
        return given
    return views.get(best) or view_at(best)  # found anew, since a detector has seen little text upside down


def legible(readings: Sequence[tuple[str, float]]) -> float:
    """About the number of characters that are read with confidence."""
    return sum(len(text) * score**SURENESS for text, score in readings)


def settles(amount: float, flipped: float, lines: int) -> bool:
    """Whether these lines read so well one way up that the page need not be tried on its side."""
    return amount > FLUENT * lines and is_clearly_more(amount, flipped)


def is_clearly_more(amount: float, other: float) -> bool:
    return amount > CLEARLY_BETTER * other + FEWEST_CHARACTERS
