"""Ways to normalise an image, shared by the code that applies them and the code that shows their result."""

from typing import Literal, NamedTuple

import numpy as np

Style = Literal["db", "imagenet"]


class Normalization(NamedTuple):
    channels: slice  # of a BGR image
    means: np.ndarray
    spreads: np.ndarray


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
    channels, means, spreads = NORMALIZATIONS[style]
    planes = image.transpose(2, 0, 1)[channels].astype(np.float32, order="C")
    planes -= means
    planes /= spreads
    return planes


def denormalize(planes: np.ndarray, style: str) -> np.ndarray:
    channels, means, spreads = NORMALIZATIONS[style]
    pixels = (planes * spreads + means)[channels].transpose(1, 2, 0)
    low, high = min(pixels.min(), 0), max(pixels.max(), 255)  # wider only after a normalisation of the user's
    return ((pixels - low) * (255 / (high - low))).round().astype(np.uint8, order="C")
