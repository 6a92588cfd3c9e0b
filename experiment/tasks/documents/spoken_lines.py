"""The reading order of a page whose text is known, which may run from right to left."""

from collections.abc import Sequence

import numpy as np

from concern.imaging.direction import has_right_to_left, is_mostly_right_to_left, word_order
from structure.detection.reading_order import reading_lines


def spoken_lines(outlines: Sequence[np.ndarray], texts: Sequence[str]) -> list[list[int]]:
    """Return the indices of a page's regions as lines in reading order, given each one's outline and text.

    Columns follow the direction of most of the page's letters, and each line that of most of its own.
    """
    if not any(map(has_right_to_left, texts)):
        return reading_lines(outlines)
    is_page_from_the_right = is_mostly_right_to_left(texts)
    if is_page_from_the_right:
        mirrored_outlines = [outline * (-1, 1) for outline in outlines]
        printed_lines = [line[::-1] for line in reading_lines(mirrored_outlines)]
    else:
        printed_lines = reading_lines(outlines)
    lines = []
    for line in printed_lines:
        words = [texts[index] for index in line]
        order = word_order(words, is_mostly_right_to_left(words, is_page_from_the_right))
        lines.append([line[place] for place in order])
    return lines
