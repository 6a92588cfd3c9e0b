"""The contact sheet of `labrig check --data`: samples as the model gets them, with their targets."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from concern.imaging.pixels import denormalize
from concern.roles import Sample

CELL_SIDE = 320
CELL_GAP = 4
COLUMNS = 4


class Overlay(NamedTuple):
    """A colour to blend over the pixels where the sample's target map `key` equals `value`."""

    key: str
    value: int
    bgr_colour: tuple[int, int, int]
    opacity: float


OVERLAYS = (
    Overlay("thresh_mask", 1, (60, 60, 255), 0.25),  # Borders are red.
    Overlay("gt", 1, (60, 220, 0), 0.6),  # The shrunk text regions are green.
    Overlay("mask", 0, (128, 128, 128), 0.6),  # What the loss ignores is grey.
)


def contact_sheet(samples: list[Sample]) -> np.ndarray:
    """Return one BGR picture that shows the samples in a grid, each with its targets painted on it."""
    rows = math.ceil(len(samples) / COLUMNS)
    sheet = np.full((rows * CELL_SIDE, COLUMNS * CELL_SIDE, 3), 255, dtype=np.uint8)
    for index, sample in enumerate(samples):
        picture = paint_targets(sample)
        scale = (CELL_SIDE - CELL_GAP) / max(picture.shape[:2])
        height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
        row, column = divmod(index, COLUMNS)
        top, left = row * CELL_SIDE, column * CELL_SIDE
        thumbnail = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        sheet[top : top + height, left : left + width] = thumbnail
    return sheet


def paint_targets(sample: Sample) -> np.ndarray:
    """Return the sample's image as 8-bit BGR, with each of its target maps laid over it in a colour."""
    image = sample["image"]
    if not isinstance(image, np.ndarray):
        image = denormalize(image.numpy(), sample.get("normalization", "db"))
    original = image.clip(0, 255)
    picture = original.astype(np.uint8)
    for key, value, colour, opacity in OVERLAYS:
        if key in sample:
            is_covered = np.asarray(sample[key]).reshape(picture.shape[:2]) == value
            picture[is_covered] = original[is_covered] * (1 - opacity) + np.multiply(colour, opacity)
    return picture
