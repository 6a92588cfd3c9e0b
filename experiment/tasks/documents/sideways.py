"""Noticing a page that lies on its side."""

from collections.abc import Callable, Sequence

import numpy as np

from experiment.tasks.documents.tiling import FAINTEST_INK
from structure.detection.shapes import Shapes

LONG_LINE = 5  # in thicknesses; a model seldom finds so long a line across text that runs the other way
FEWEST_LINES = 4
CLEARLY_MORE = 1.3
PAPER_SHARE, PAPER_TONES = 0.6, 48  # of a page, this much lies within so many grey levels
SAMPLES = 64  # along each side


def is_sideways(
    image: np.ndarray, regions: Sequence[np.ndarray], find: Callable[[np.ndarray], Sequence[np.ndarray]]
) -> bool:
    """Whether the model finds clearly more lines with the page turned. Only a doubtful page is tried so."""
    shapes = Shapes.of(regions)
    level, upright = long_lines(shapes, level=True), long_lines(shapes, level=False)
    if level.sum() > shapes.lengths.sum() / 2:
        return False
    if len(upright) < FEWEST_LINES and not (looks_like_paper(image) and np.ptp(image) > FAINTEST_INK):
        return False
    turned = long_lines(Shapes.of(find(np.ascontiguousarray(np.rot90(image)))), level=True)
    return len(turned) >= FEWEST_LINES and turned.sum() > CLEARLY_MORE * level.sum()


def long_lines(shapes: Shapes, level: bool) -> np.ndarray:
    """Their lengths."""
    is_long = shapes.lengths > LONG_LINE * shapes.thicknesses
    return shapes.lengths[is_long & ((np.abs(shapes.angles) <= 45) == level)]


def looks_like_paper(image: np.ndarray) -> bool:
    rows, columns = (max(side // SAMPLES, 1) for side in image.shape[:2])
    tones = np.sort(image[::rows, ::columns].min(axis=2), axis=None)
    count = int(PAPER_SHARE * len(tones))
    return bool((tones[count:] - tones[: len(tones) - count]).min() <= PAPER_TONES and tones[count] > 127)
