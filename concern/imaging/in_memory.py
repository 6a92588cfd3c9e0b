"""From an array or a Pillow image to 8-bit BGR pixels, as `decoding.py` makes them from a file."""

from typing import Literal

import cv2
import numpy as np
from PIL import Image

from concern.errors import InputError
from concern.imaging.decoding import TURNS, on_white, orientation_tag

Channels = Literal["bgr", "rgb"]


def from_pillow(image: Image.Image, upright: bool) -> np.ndarray:
    shown = on_white(image.copy(), b"")  # a copy has no file's format, whose bytes would be asked for
    tag = orientation_tag(image) if upright else 1
    return cv2.cvtColor(np.asarray(shown.transpose(TURNS[tag]) if tag in TURNS else shown), cv2.COLOR_RGB2BGR)


def from_array(array: np.ndarray, channels: Channels) -> np.ndarray:
    """Grey or colour, with or without alpha. Transparent parts are white."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or not pixels.size:
        raise InputError(
            f"an array of shape {array.shape} is not one image; "
            "give (height, width) or (height, width, channels), and a list for several"
        )
    pixels = np.ascontiguousarray(in_8_bits(pixels))
    if pixels.shape[2] in (2, 4):
        ink = cv2.multiply(255 - pixels[..., :-1], pixels[..., [-1] * (pixels.shape[2] - 1)], scale=1 / 255)
        pixels = np.atleast_3d(255 - ink)
    if pixels.shape[2] == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if channels == "rgb" else pixels


def in_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Floats run to 1 or to 255, and uint16 to 65,535 unless all its values fit in 8 bits."""
    kind = pixels.dtype.kind
    if pixels.dtype == np.uint8:
        return pixels
    if kind not in "buif":
        raise InputError(f"an array of {pixels.dtype} is not an image; give uint8 or floats")
    low, high = float(pixels.min()), float(pixels.max())
    if kind == "u" and pixels.itemsize == 2 and high > 255:
        return (pixels >> 8).astype(np.uint8)
    white = 1 if kind in "bf" and high <= 1.5 else 255
    if not (-0.25 * white <= low and high <= 1.5 * white):  # resampling overshoots a little
        raise InputError(
            f"the array's values run from {low:g} to {high:g}; "
            "give pixels from 0 to 1 or from 0 to 255, which are not yet normalised"
        )
    return (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
