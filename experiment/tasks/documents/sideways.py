"""Noticing a page that lies on its side, without a recogniser."""

from collections.abc import Callable, Sequence

import numpy as np

from experiment.tasks.documents.tiling import FAINTEST_INK
from structure.detection.shapes import Shapes

# A line is long at this many times its thickness. A model seldom finds one across sideways text.
LONG_LINE = 5
FEWEST_LINES = 4
CLEARLY_MORE = 1.3
# On a page, at least this share of the pixels lies within so many grey levels.
PAPER_SHARE = 0.6
PAPER_TONES = 48
SAMPLES_PER_SIDE = 64


def is_sideways(
    image: np.ndarray,
    outlines: Sequence[np.ndarray],
    find_outlines: Callable[[np.ndarray], Sequence[np.ndarray]],
) -> bool:
    """Return whether a page shows clearly more long lines once it is turned by 90 degrees.

    `outlines` are the regions of the page as it lies, and `find_outlines` finds those of the turned page.
    Only a page on which few long, level lines were found is tried in that way.
    """
    shapes = Shapes.of(outlines)
    level_lengths = long_line_lengths(shapes, level=True)
    if level_lengths.sum() > shapes.lengths.sum() / 2:
        return False
    has_upright_lines = len(long_line_lengths(shapes, level=False)) >= FEWEST_LINES
    if not (has_upright_lines or (looks_like_paper(image) and np.ptp(image) > FAINTEST_INK)):
        return False
    turned_shapes = Shapes.of(find_outlines(np.ascontiguousarray(np.rot90(image))))
    turned_lengths = long_line_lengths(turned_shapes, level=True)
    return len(turned_lengths) >= FEWEST_LINES and turned_lengths.sum() > CLEARLY_MORE * level_lengths.sum()


def long_line_lengths(shapes: Shapes, level: bool) -> np.ndarray:
    """Return the lengths of the long lines within 45 degrees of level or, without `level`, of upright."""
    is_long = shapes.lengths > LONG_LINE * shapes.thicknesses
    return shapes.lengths[is_long & ((np.abs(shapes.angles) <= 45) == level)]


def looks_like_paper(image: np.ndarray) -> bool:
    """Return whether most of an image has nearly one tone, and that tone is light."""
    row_step, column_step = (max(side // SAMPLES_PER_SIDE, 1) for side in image.shape[:2])
    tones = np.sort(image[::row_step, ::column_step].min(axis=2), axis=None)
    count = int(PAPER_SHARE * len(tones))
    return bool((tones[count:] - tones[: len(tones) - count]).min() <= PAPER_TONES and tones[count] > 127)
