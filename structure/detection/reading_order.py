"""The order in which a person would read the regions of a page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from concern.imaging.geometry import rotation, transform
from structure.detection.shapes import RegionGeometry, weighted_median

# A line of running text is at least this many times as long as it is high. Most cells of a table are not.
PROSE_ASPECT_RATIO = 12
MIN_COLUMN_LINES = 5  # It takes this many lines of running text to make a column.
WORD_ASPECT_RATIO = 1.5  # A squarer region, such as a single digit, may lie at any angle.


def reading_order(regions: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of a page's regions, in the order in which a person would read them."""
    return [index for line in reading_lines(regions) for index in line]


def reading_lines(regions: Sequence[np.ndarray]) -> list[list[int]]:
    """Return the indices of a page's regions as lines, from top to bottom, and each from left to right.

    Columns of running text are read one after the other. Tables, forms and receipts are read row by row.
    """
    if len(regions) < 2:
        return [[index] for index in range(len(regions))]
    levelling = rotation(-page_skew(regions))
    outlines = [transform(np.asarray(region), levelling) for region in regions]
    layout = Layout(np.array([(*outline.min(axis=0), *outline.max(axis=0)) for outline in outlines]))
    lines: list[list[int]] = []
    pending_blocks = [np.arange(len(regions))]
    while pending_blocks:
        block = pending_blocks.pop()
        if parts := layout.split_at_gutter(block):
            pending_blocks += reversed(parts)
        else:
            lines += layout.group_into_lines(block)
    return lines


def page_skew(regions: Sequence[np.ndarray]) -> float:
    """Return the clockwise slope of a page's text lines in degrees, or 0 if none is roughly horizontal."""
    geometry = RegionGeometry.of(regions)
    is_line = geometry.are_level_lines
    if not is_line.any():  # A table or a form may have only short words.
        is_word = geometry.lengths > WORD_ASPECT_RATIO * geometry.thicknesses
        is_line = is_word & (np.abs(geometry.angles) <= 45)
    return weighted_median(geometry.angles[is_line], geometry.lengths[is_line]) if is_line.any() else 0.0


class ColumnSplit(NamedTuple):
    """A split of a page's regions around two columns of text, as four boolean masks in reading order."""

    above: np.ndarray
    left: np.ndarray
    right: np.ndarray
    below: np.ndarray


class Layout:
    """The bounding boxes of a page's regions, after deskewing the page so that its lines are horizontal.

    Its methods take a block, which is an array with the indices of some of those regions.

    Args:
        boxes: The left, top, right and bottom of each region.
    """

    def __init__(self, boxes: np.ndarray) -> None:
        """Measure a page's text regions from `boxes`, which has a row (left, top, right, bottom) for each."""
        self.left, top, self.right, bottom = boxes.T
        self.middle = (top + bottom) / 2
        self.height = bottom - top
        self.is_prose = self.right - self.left >= PROSE_ASPECT_RATIO * self.height

    def group_into_lines(self, block: np.ndarray) -> list[list[int]]:
        """Group the region indices in `block` into lines, from top to bottom, and each from left to right.

        Regions are visited from the left. Each joins the line whose last region is vertically nearest, or
        starts a new line if none is near enough. So a line may bend, as it does on a curled page.
        """
        lines: list[list[int]] = []
        last_region_of_line = np.empty(len(block), int)
        for index in block[np.lexsort((self.middle[block], self.left[block]))].tolist():
            line_ends = last_region_of_line[: len(lines)]
            distances = np.abs(self.middle[line_ends] - self.middle[index])
            heights = (self.height[line_ends] + self.height[index]) / 2
            # A region that overlaps a line's end horizontally, at another height, belongs to another line.
            is_stacked = (self.right[line_ends] - self.left[index] > heights) & (distances > heights / 4)
            fitting_lines = np.flatnonzero((distances <= heights / 2) & ~is_stacked)
            if fitting_lines.size:
                line_number = fitting_lines[distances[fitting_lines].argmin()]
            else:
                line_number = len(lines)
                lines.append([])
            lines[line_number].append(index)
            last_region_of_line[line_number] = index
        return sorted(lines, key=lambda line: self.middle[line].mean())

    def split_at_gutter(self, block: np.ndarray) -> list[np.ndarray]:
        """Split the region indices in `block` at the gap between its two largest columns of text.

        The result is four arrays of indices: the regions above the columns, the left column, the right
        column, and the regions below. It is an empty list if the block has no columns.
        """
        best_split = max(
            self.column_splits(block), key=lambda split: (split.left | split.right).sum(), default=None
        )
        return [] if best_split is None else [block[mask] for mask in best_split]

    def column_splits(self, block: np.ndarray) -> Iterator[ColumnSplit]:
        """Yield each way to split the region indices in `block` into two side-by-side columns of prose.

        The candidates for the gutter, the gap between the columns, lie just left of each line of prose.
        """
        prose = block[self.is_prose[block]]
        if len(prose) < 2 * MIN_COLUMN_LINES:
            return
        middles = self.middle[block]
        for gutter in np.unique(np.floor(self.left[prose] - self.height[prose] / 4)):
            is_left, is_right = self.right[block] <= gutter, self.left[block] >= gutter
            # Whatever crosses the gutter, such as a heading, ends one band of the page and starts the next.
            crossings = np.sort(middles[~is_left & ~is_right])
            bands = np.searchsorted(crossings, middles)
            for band in np.flatnonzero(np.bincount(bands[is_left]) >= MIN_COLUMN_LINES):
                left = is_left & (bands == band)
                right = ~is_left & is_right & (bands == band)
                if self.is_column(block[left]) and self.is_column(block[right]):
                    above = bands < band
                    yield ColumnSplit(above, left, right, ~(above | left | right))

    def is_column(self, block: np.ndarray) -> bool:
        """Return whether the regions in `block` are mostly lines of prose, and enough for a column."""
        return self.is_prose[block].sum() >= max(MIN_COLUMN_LINES, 2 / 3 * len(block))
