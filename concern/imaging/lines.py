"""The image of a line of text, as a recogniser takes it in training and in use."""

import unicodedata
from itertools import pairwise

import cv2
import numpy as np

FRAME_WIDTH = 4  # a recogniser gives one frame for so many columns of a prepared line
WIDEST_LINE = 16_384  # prepared columns; a line is squeezed to this, which holds about 1,000 characters
FAINTEST = 8  # grey levels: added to a line's contrast, so that blank paper's grain is not taken for ink


def prepared_width(crop_height: int, crop_width: int, height: int) -> int:
    frames = round(crop_width * height / crop_height / FRAME_WIDTH)
    return min(max(frames, 2) * FRAME_WIDTH, WIDEST_LINE)


def resized(image: np.ndarray, width: int, height: int) -> np.ndarray:
    is_reduced = height < image.shape[0]
    return cv2.resize(
        image, (width, height), interpolation=cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR
    )


def grey_of(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image


def prepare_line(crop: np.ndarray, height: int) -> np.ndarray:
    """From 8-bit BGR or grey to floats of (height, width), in which paper is near 0 and dark ink positive."""
    grey = resized(grey_of(crop), prepared_width(crop.shape[0], crop.shape[1], height), height)
    median = np.searchsorted(np.bincount(grey.ravel()).cumsum(), grey.size / 2)
    contrast = cv2.meanStdDev(grey)[1].item() + FAINTEST
    return (np.float32(median) - grey) / np.float32(contrast)


def clean_text(text: str) -> str:
    """One spelling for what looks the same: composed accents, and single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def frames_needed(text: str) -> int:
    """CTC takes a frame for each character, and one more between two that are the same."""
    return len(text) + sum(one == other for one, other in pairwise(text))
