"""Converting an array or a Pillow image to the 8-bit BGR pixels that `decoding.py` makes from a file."""

from typing import Literal

import cv2
import numpy as np
from PIL import Image

from concern.errors import InputError
from concern.imaging.decoding import NOT_TURNED, flatten, orientation_tag, turn_and_convert_to_bgr
from concern.imaging.pixels import OVERSHOOT_FACTOR, white_level

Channels = Literal["bgr", "rgb"]


def from_pillow(image: Image.Image, upright: bool) -> np.ndarray:
    """Return a Pillow image as 8-bit BGR pixels, with transparent parts filled as in a file.

    With `upright`, the image is rotated or flipped according to its EXIF orientation tag.
    """
    # A copy has no file format, so `flatten` will not look for the bytes of a file.
    rgb_image = flatten(image.copy(), b"")
    return turn_and_convert_to_bgr(rgb_image, orientation_tag(image) if upright else NOT_TURNED)


def from_array(array: np.ndarray, channels: Channels) -> np.ndarray:
    """Return a grey or colour image array, with or without alpha, as 8-bit BGR pixels.

    `channels` gives the order of the array's colours. Transparent parts are filled as in a file.
    """
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or not pixels.size:
        raise InputError(
            f"an array of shape {array.shape} is not one image; "
            "give (height, width) or (height, width, channels), and a list for several"
        )
    pixels = np.ascontiguousarray(convert_to_uint8(pixels))
    has_alpha = pixels.shape[2] in (2, 4)
    if has_alpha:  # The background has no hue, so the order of the colours does not matter.
        pixels = np.array(flatten(Image.fromarray(pixels), b""))
    if pixels.shape[2] == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if channels == "rgb" else pixels


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Return pixels of any numeric type as uint8, or raise an InputError if they are far out of range.

    Floats may range from 0 to 1 or from 0 to 255. uint16 values are divided by 256, unless they all fit in 8
    bits already.
    """
    kind = pixels.dtype.kind
    if pixels.dtype == np.uint8:
        return pixels
    if kind not in "buif":
        raise InputError(f"an array of {pixels.dtype} is not an image; give uint8 or floats")
    brightest_pixel = pixels.max()
    lowest, highest = float(pixels.min()), float(brightest_pixel)
    if kind == "u" and pixels.itemsize == 2 and highest > 255:
        return (pixels >> 8).astype(np.uint8)
    white = white_level(brightest_pixel)
    # Resampling can overshoot black and white a little, so there is a margin. NaN fails both comparisons.
    if not (-0.25 * white <= lowest and highest <= OVERSHOOT_FACTOR * white):
        raise InputError(
            f"the array's values run from {lowest:g} to {highest:g}; "
            "give pixels from 0 to 1 or from 0 to 255, which are not yet normalised"
        )
    return (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
