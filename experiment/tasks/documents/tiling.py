"""Detecting in bounded memory.

The tiles' maps are joined before regions are traced, so no seam cuts a region.
"""

import math
from itertools import pairwise, product

import cv2
import numpy as np

from data.detection.augmenters import STRIDE
from experiment.tasks.detection.detector import Detector, Region, Size

TILE = 1024  # This is the side of the part of a tile's map that is kept.
CONTEXT = 128  # The network sees this many more pixels on each side of that part.
LARGEST_MAP = 64_000_000  # This counts pixels.
FAINTEST_INK = 16  # An area that varies by fewer grey levels is blank.


def largest_scale(image: np.ndarray) -> float:
    """Return the scale at which the image's map would have LARGEST_MAP pixels."""
    return math.sqrt(LARGEST_MAP / (image.shape[0] * image.shape[1]))


def detect_in_tiles(detector: Detector, image: np.ndarray, size: Size) -> list[Region]:
    """Return an image's regions in its own coordinates, found in tiles with the image stretched to `size`."""
    height, width = image.shape[:2]
    # Validation resizes linearly, but that would skip pixels of an image that is reduced to less than half.
    interpolation = cv2.INTER_AREA if size[1] < height / 2 else cv2.INTER_LINEAR
    pixels = cv2.resize(image, size, interpolation=interpolation)
    return detector.trace(tiled_map(detector, pixels), height, width)


def tiled_map(detector: Detector, pixels: np.ndarray) -> np.ndarray:
    """Return the probability map of 8-bit BGR pixels, computed tile by tile. Blank paper gets zeros."""
    probability = np.zeros(pixels.shape[:2], np.float32)
    for rows, columns in product(*map(tile_spans, probability.shape)):
        if not (inked_area := inked_part(pixels, rows, columns)):
            continue
        seen_area = tuple(slice(max(span.start - CONTEXT, 0), span.stop + CONTEXT) for span in inked_area)
        inked_within_seen = tuple(
            slice(inner.start - outer.start, inner.stop - outer.start)
            for inner, outer in zip(inked_area, seen_area, strict=True)
        )
        seen_map = detector.probability(np.ascontiguousarray(pixels[seen_area]))
        probability[inked_area] = seen_map[inked_within_seen]
    return probability


def tile_spans(length: int) -> list[slice]:
    """Return spans of about equal length that cover one side of an image.

    They start on the network's grid, so that each tile computes what one large pass would.
    """
    count = 1 if length <= TILE + 2 * CONTEXT else math.ceil(length / TILE)  # A lone tile needs no context.
    starts = [index * length // count // STRIDE * STRIDE for index in range(count)]
    return [slice(*span) for span in pairwise([*starts, length])]


def inked_part(pixels: np.ndarray, rows: slice, columns: slice) -> tuple[slice, slice] | None:
    """Return the rows and the columns of a tile without its blank margins, or None if all of it is blank."""
    tile = pixels[rows, columns]
    paper = tile[0, 0].astype(float)
    is_paper = cv2.inRange(tile, paper - FAINTEST_INK, paper + FAINTEST_INK)
    left, top, width, height = cv2.boundingRect(cv2.bitwise_not(is_paper))
    return (span_around_ink(rows, top, height), span_around_ink(columns, left, width)) if width else None


def span_around_ink(span: slice, offset: int, length: int) -> slice:
    """Return the part of a tile's span that holds ink of this `length` at this `offset`, with a margin.

    The margin is room for a region to reach past its ink, as it does across a space between words.
    """
    start = span.start + max(offset - CONTEXT // 2, 0) // STRIDE * STRIDE
    return slice(start, min(span.start + offset + length + CONTEXT // 2, span.stop))
