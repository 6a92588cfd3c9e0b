"""Detecting in bounded memory. The tiles' maps are joined before tracing, so no seam cuts a region."""

import math
from itertools import pairwise, product

import cv2
import numpy as np

from data.detection.augmenters import STRIDE
from experiment.tasks.detection.detector import Detector, Region, Size

TILE = 1024  # the side of the part of a tile's map that is kept
CONTEXT = 128  # what the network sees around that part
LARGEST_MAP = 64_000_000  # pixels
FAINTEST_INK = 16  # grey levels; an area that varies by less is blank


def largest_scale(image: np.ndarray) -> float:
    return math.sqrt(LARGEST_MAP / (image.shape[0] * image.shape[1]))


def detect_at(detector: Detector, image: np.ndarray, size: Size) -> list[Region]:
    """With the image stretched to `size` for the model."""
    height, width = image.shape[:2]
    skips_pixels = size[1] < height / 2  # if it were done linearly, as in validation
    pixels = cv2.resize(image, size, interpolation=cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR)
    return detector.trace(tiled_map(detector, pixels), height, width)


def tiled_map(detector: Detector, pixels: np.ndarray) -> np.ndarray:
    probability = np.zeros(pixels.shape[:2], np.float32)
    for rows, columns in product(*map(spans, probability.shape)):
        if not (inked := inked_part(pixels, rows, columns)):
            continue
        seen = tuple(slice(max(span.start - CONTEXT, 0), span.stop + CONTEXT) for span in inked)
        kept = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inked, seen, strict=True))
        probability[inked] = detector.probability(np.ascontiguousarray(pixels[seen]))[kept]
    return probability


def spans(length: int) -> list[slice]:
    """Of about equal lengths, and on the network's grid, so that each computes what one large pass would."""
    count = 1 if length <= TILE + 2 * CONTEXT else math.ceil(length / TILE)  # one needs no context
    starts = [index * length // count // STRIDE * STRIDE for index in range(count)]
    return [slice(*span) for span in pairwise([*starts, length])]


def inked_part(pixels: np.ndarray, rows: slice, columns: slice) -> tuple[slice, slice] | None:
    """A tile less its blank margins, which need no network."""
    tile = pixels[rows, columns]
    paper = tile[0, 0].astype(float)
    is_paper = cv2.inRange(tile, paper - FAINTEST_INK, paper + FAINTEST_INK)
    left, top, width, height = cv2.boundingRect(cv2.bitwise_not(is_paper))
    return (padded_part(rows, top, height), padded_part(columns, left, width)) if width else None


def padded_part(span: slice, offset: int, length: int) -> slice:
    """With room for a region to reach past its ink, as it does across a space between words."""
    start = span.start + max(offset - CONTEXT // 2, 0) // STRIDE * STRIDE
    return slice(start, min(span.start + offset + length + CONTEXT // 2, span.stop))
