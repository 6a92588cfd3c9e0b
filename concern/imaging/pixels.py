"""Ways to normalise an image, shared by the code that applies them and the code that shows their result."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Style = Literal["db", "imagenet"]

STRIP_PIXELS = 64_000  # images are normalised in strips this large, whose floats fit in a core's cache


class Normalization(NamedTuple):
    channels: slice  # picks the output's channel order from a BGR image
    means: np.ndarray
    stds: np.ndarray


def per_channel(*values: float) -> np.ndarray:
    return np.array(values, dtype=np.float32)[:, None, None]


NORMALIZATIONS = {
    # DB subtracts these RGB means from B, G and R. That is a slip, but its trained weights depend on it.
    "db": Normalization(np.s_[:], per_channel(122.67891434, 116.66876762, 104.00698793), per_channel(255)),
    "imagenet": Normalization(
        np.s_[::-1], per_channel(123.675, 116.28, 103.53), per_channel(58.395, 57.12, 57.375)
    ),
}


def normalize(image: np.ndarray, style: str) -> np.ndarray:
    """From height × width × BGR to float planes."""
    return normalize_all([image], style)[0]


def normalize_all(images: Sequence[np.ndarray], style: str) -> np.ndarray:
    import cv2  # imported here so that experiments without images start faster

    channels, means, stds = NORMALIZATIONS[style]
    height, width, depth = images[0].shape
    stack, rows = np.empty((len(images), depth, height, width), np.float32), max(STRIP_PIXELS // width, 1)
    for image, planes in zip(images, stack, strict=True):
        for top in range(0, height, rows):
            strip, source = planes[:, top : top + rows], image[top : top + rows]
            parts = cv2.split(source) if source.dtype == np.uint8 else source.transpose(2, 0, 1)
            for plane, part in zip(strip, parts[channels], strict=True):
                plane[...] = part
            strip -= means
            strip /= stds
    return stack


def denormalize(planes: np.ndarray, style: str) -> np.ndarray:
    channels, means, stds = NORMALIZATIONS[style]
    pixels = (planes * stds + means)[channels].transpose(1, 2, 0)
    # Values leave 0 to 255 only if the user normalised the image another way. Then rescale them to fit.
    low, high = min(pixels.min(), 0), max(pixels.max(), 255)
    return ((pixels - low) * (255 / (high - low))).round().astype(np.uint8, order="C")


def described(style: str) -> dict[str, Any]:
    """For an exported file's metadata."""
    channels, means, stds = NORMALIZATIONS[style]
    mean, std = ([round(float(one), 5) for one in np.broadcast_to(of.ravel(), 3)] for of in (means, stds))
    return {"channels": "BGR"[channels], "mean": mean, "std": std}
