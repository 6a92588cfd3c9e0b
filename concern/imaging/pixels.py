"""The ranges of pixel values, and the styles in which an image is normalised for a model.

The code that normalises images and the visualizers that undo it both take the constants from here.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Style = Literal["db", "imagenet"]

STRIP_PIXELS = 64_000  # An image is normalised in strips of this size, whose floats fit in a core's cache.
OVERSHOOT_FACTOR = 1.5  # Resampling can push a pixel past white, though not to this many times white.


class Normalization(NamedTuple):
    """The constants of one style of normalisation, which computes (pixels − means) / stds."""

    channels: slice  # This slice puts the channels of a BGR image in the order that the model takes.
    means: np.ndarray
    stds: np.ndarray


def per_channel(*values: float) -> np.ndarray:
    """Return the values as float32 of shape (channels, 1, 1), which broadcasts over an image's planes."""
    return np.array(values, dtype=np.float32)[:, None, None]


NORMALIZATIONS = {
    # DB (the DBNet authors' project) subtracts these RGB means from B, G and R. That is a bug, but its
    # trained weights depend on it.
    "db": Normalization(np.s_[:], per_channel(122.67891434, 116.66876762, 104.00698793), per_channel(255)),
    "imagenet": Normalization(
        np.s_[::-1], per_channel(123.675, 116.28, 103.53), per_channel(58.395, 57.12, 57.375)
    ),
}


def white_level(pixels: np.ndarray) -> int:
    """Return the pixel value of white: 1 for booleans and for floats that are all at most 1.5, else 255."""
    if pixels.dtype.kind in "bf" and not (pixels > OVERSHOOT_FACTOR).any():
        return 1
    return 255


def normalize(image: np.ndarray, style: str) -> np.ndarray:
    """Return a BGR image of shape (height, width, 3) as normalised float32 of shape (3, height, width).

    `style` is "db" or "imagenet", and selects the channel order, means and standard deviations.
    """
    return normalize_all([image], style)[0]


def normalize_all(images: Sequence[np.ndarray], style: str) -> np.ndarray:
    """Return BGR images of one size as a normalised float32 batch of shape (count, 3, height, width).

    `style` is "db" or "imagenet", and selects the channel order, means and standard deviations. Each image is
    processed in horizontal strips that fit in the CPU's cache.
    """
    import cv2  # It is imported here so that experiments without images start faster.

    channels, means, stds = NORMALIZATIONS[style]
    height, width, depth = images[0].shape
    batch = np.empty((len(images), depth, height, width), np.float32)
    strip_height = max(STRIP_PIXELS // width, 1)
    for image, planes in zip(images, batch, strict=True):
        for top in range(0, height, strip_height):
            source = image[top : top + strip_height]
            source_planes = cv2.split(source) if source.dtype == np.uint8 else source.transpose(2, 0, 1)
            strip = planes[:, top : top + strip_height]
            for plane, source_plane in zip(strip, source_planes[channels], strict=True):
                plane[...] = source_plane
            strip -= means
            strip /= stds
    return batch


def denormalize(planes: np.ndarray, style: str) -> np.ndarray:
    """Undo `normalize`: return floats of shape (3, height, width) as an 8-bit BGR image."""
    channels, means, stds = NORMALIZATIONS[style]
    pixels = (planes * stds + means)[channels].transpose(1, 2, 0)
    # Values fall outside 0 to 255 only if the user normalised the image differently. They are scaled to fit.
    low, high = min(pixels.min(), 0), max(pixels.max(), 255)
    return ((pixels - low) * (255 / (high - low))).round().astype(np.uint8, order="C")


def describe_style(style: str) -> dict[str, Any]:
    """Return a normalisation style's channel order, `mean` and `std`, for an exported file's metadata."""

    def as_three_floats(constants: np.ndarray) -> list[float]:
        """Return one rounded float for each colour channel. A single constant is repeated three times."""
        return [round(float(constant), 5) for constant in np.broadcast_to(constants.ravel(), 3)]

    channels, means, stds = NORMALIZATIONS[style]
    return {"channels": "BGR"[channels], "mean": as_three_floats(means), "std": as_three_floats(stds)}
