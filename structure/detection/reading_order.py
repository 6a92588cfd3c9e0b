"""The order in which a person would read a page's regions."""

from collections.abc import Iterator, Sequence

import numpy as np

from concern.imaging.geometry import rotation, transform
from structure.detection.shapes import Shapes, weighted_median

PROSE = 12  # a line of running text is at least this many times as long as it is high; most cells are not
COLUMN_LINES = 5  # the fewest such lines that make a column


def reading_order(regions: Sequence[np.ndarray]) -> list[int]:
    return [index for line in reading_lines(regions) for index in line]


def reading_lines(regions: Sequence[np.ndarray]) -> list[list[int]]:
    """The regions' indices: lines from top to bottom, each from left to right.

    Columns of running text are read one after the other. Tables, forms and receipts are read across.
    """
    if len(regions) < 2:
        return [[index] for index in range(len(regions))]
    level = rotation(-skew(regions))
    outlines = [transform(np.asarray(one), level) for one in regions]
    layout = Layout(np.array([(*one.min(axis=0), *one.max(axis=0)) for one in outlines]))
    lines: list[list[int]] = []
    blocks = [np.arange(len(regions))]
    while blocks:
        block = blocks.pop()
        if parts := layout.split_at_gutter(block):
            blocks += reversed(parts)
        else:
            lines += layout.line_by_line(block)
    return lines


def skew(regions: Sequence[np.ndarray]) -> float:
    shapes = Shapes.of(regions)
    lines = shapes.are_level_lines
    return weighted_median(shapes.angles[lines], shapes.lengths[lines]) if lines.any() else 0.0


class Layout:
    """The regions' boxes on the levelled page. A block is an array of their indices."""

    def __init__(self, boxes: np.ndarray) -> None:
        self.left, top, self.right, bottom = boxes.T
        self.middle, self.height = (top + bottom) / 2, bottom - top
        self.is_prose = self.right - self.left >= PROSE * self.height

    def line_by_line(self, block: np.ndarray) -> list[list[int]]:
        """Lines grow to the right, each from its last region, so they may bend as a curled page does."""
        lines: list[list[int]] = []
        ends = np.empty(len(block), int)
        for index in block[np.lexsort((self.middle[block], self.left[block]))].tolist():
            last = ends[: len(lines)]
            apart = np.abs(self.middle[last] - self.middle[index])
            height = (self.height[last] + self.height[index]) / 2
            is_stacked = (self.right[last] - self.left[index] > height) & (apart > height / 4)
            if (fitting := np.flatnonzero((apart <= height / 2) & ~is_stacked)).size:
                line = fitting[apart[fitting].argmin()]
            else:
                line = len(lines)
                lines.append([])
            lines[line].append(index)
            ends[line] = index
        return sorted(lines, key=lambda line: self.middle[line].mean())

    def split_at_gutter(self, block: np.ndarray) -> list[np.ndarray]:
        """What is above the largest two columns, the left one, the right one, and the rest; or nothing."""
        parts = max(self.splits(block), key=lambda one: (one[1] | one[2]).sum(), default=())
        return [block[part] for part in parts]

    def splits(self, block: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        prose, middle = block[self.is_prose[block]], self.middle[block]
        if len(prose) < 2 * COLUMN_LINES:
            return
        for gutter in np.unique(np.floor(self.left[prose] - self.height[prose] / 4)):
            is_left, is_right = self.right[block] <= gutter, self.left[block] >= gutter
            # Whatever crosses the gutter, such as a heading, ends one band of the page and starts the next.
            crossings = np.sort(middle[~is_left & ~is_right])
            bands = np.searchsorted(crossings, middle)
            for band in np.flatnonzero(np.bincount(bands[is_left]) >= COLUMN_LINES):
                left, right = is_left & (bands == band), ~is_left & is_right & (bands == band)
                if self.is_column(block[left]) and self.is_column(block[right]):
                    above = bands < band
                    yield above, left, right, ~(above | left | right)

    def is_column(self, block: np.ndarray) -> bool:
        return self.is_prose[block].sum() >= max(COLUMN_LINES, 2 / 3 * len(block))
