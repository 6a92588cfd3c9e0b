"""A contact sheet: samples as the model gets them, with their targets."""

import math

import cv2
import numpy as np

from concern.imaging.pixels import denormalize
from concern.roles import Sample

CELL = 320
COLUMNS = 4
# Target, the value that is painted, and its BGR: a red border, green kernels and a grey mask.
PAINTS = (("thresh_mask", 1, (60, 60, 255)), ("gt", 1, (60, 220, 0)), ("mask", 0, (128, 128, 128)))


def contact_sheet(samples: list[Sample]) -> np.ndarray:
    rows = math.ceil(len(samples) / COLUMNS)
    sheet = np.full((rows * CELL, COLUMNS * CELL, 3), 255, dtype=np.uint8)
    for index, sample in enumerate(samples):
        picture = with_targets_painted(sample)
        scale = (CELL - 4) / max(picture.shape[:2])
        size = [max(round(side * scale), 1) for side in picture.shape[1::-1]]
        top, left = (CELL * part for part in divmod(index, COLUMNS))
        sheet[top : top + size[1], left : left + size[0]] = cv2.resize(
            picture, size, interpolation=cv2.INTER_AREA
        )
    return sheet


def with_targets_painted(sample: Sample) -> np.ndarray:
    image = sample["image"]
    if not isinstance(image, np.ndarray):
        image = denormalize(image.numpy(), sample.get("normalization", "db"))
    plain, picture = image.clip(0, 255), image.clip(0, 255).astype(np.uint8)
    for key, value, colour in PAINTS:
        if key in sample:
            where = np.asarray(sample[key]).reshape(picture.shape[:2]) == value
            strength = 0.25 if key == "thresh_mask" else 0.6
            picture[where] = plain[where] * (1 - strength) + np.multiply(colour, strength)
    return picture
