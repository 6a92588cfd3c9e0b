"""Preparing the image and the text of one line for a recogniser, alike in training and in prediction."""

import unicodedata
from itertools import pairwise

import cv2
import numpy as np

FRAME_WIDTH = 4  # Each output time step (frame) of a recogniser covers this many pixel columns.
MAX_LINE_WIDTH = 16_384  # A wider line is squeezed to this many columns, which hold about 1,000 characters.
# These grey levels are added to a line's contrast, so that the grain of blank paper is not amplified.
CONTRAST_FLOOR = 8


def prepared_width(crop_height: int, crop_width: int, height: int) -> int:
    """Return the width in pixels that a line's crop gets when it is scaled to `height` for a recogniser.

    The width is rounded to a multiple of FRAME_WIDTH, the columns for one output time step. It is at least
    two time steps, and at most MAX_LINE_WIDTH.
    """
    frame_count = round(crop_width * height / crop_height / FRAME_WIDTH)
    return min(max(frame_count, 2) * FRAME_WIDTH, MAX_LINE_WIDTH)


def resize_line(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize an image. If its height shrinks, pixels are averaged, so that thin strokes survive."""
    interpolation = cv2.INTER_AREA if height < image.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)


def to_grey(image: np.ndarray) -> np.ndarray:
    """Return a BGR image as a grey one of shape (height, width). A grey image is returned as it is."""
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image


def prepare_line(crop: np.ndarray, height: int) -> np.ndarray:
    """Return an 8-bit BGR or grey crop as a recogniser's input: floats of shape (height, width).

    The median grey level is assumed to be the paper and becomes 0, and darker ink becomes positive. The
    values are divided by their standard deviation plus CONTRAST_FLOOR, which normalises the contrast.
    """
    grey = resize_line(to_grey(crop), prepared_width(crop.shape[0], crop.shape[1], height), height)
    median = np.searchsorted(np.bincount(grey.ravel()).cumsum(), grey.size / 2)
    contrast = cv2.meanStdDev(grey)[1].item() + CONTRAST_FLOOR
    return (np.float32(median) - grey) / np.float32(contrast)


def clean_text(text: str) -> str:
    """Return `text` with composed accents and single spaces, so that texts which look alike are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def frames_needed(text: str) -> int:
    """Return the fewest time steps (frames) in which CTC can output `text`.

    CTC needs one time step for each character, and a blank between two identical neighbouring characters.
    """
    return len(text) + sum(left == right for left, right in pairwise(text))
