"""Affine transforms that are multiplied together first, so that an image is resampled only once."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from concern.config.bounds import LARGEST_SIDE
from concern.errors import InputError
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample


@dataclass(frozen=True)
class Warp:
    """An image still to be drawn: `pixels`, mapped by `matrix` onto a canvas of `width` × `height`."""

    pixels: np.ndarray
    matrix: np.ndarray
    width: int
    height: int
    blur: float = 0.0  # the sigma of a Gaussian blur, in pixels of the canvas

    @classmethod
    def of(cls, image: "np.ndarray | Warp") -> "Warp":
        return image if isinstance(image, Warp) else cls(image, np.eye(3), image.shape[1], image.shape[0])

    def then(self, matrix: np.ndarray, width: int, height: int, blur: float = 0.0) -> "Warp":
        scale = math.sqrt(abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]))
        return Warp(self.pixels, matrix @ self.matrix, width, height, math.hypot(self.blur * scale, blur))

    def draw(self) -> np.ndarray:
        return cv2.GaussianBlur(self.resample(), (0, 0), self.blur) if self.blur > 0.01 else self.resample()

    def resample(self) -> np.ndarray:
        size = (self.width, self.height)
        if max(size) > LARGEST_SIDE:
            raise InputError(f"an image was resized to {size}; no side may pass {LARGEST_SIDE} pixels")
        stretch = scaling(self.width / self.pixels.shape[1], self.height / self.pixels.shape[0])
        if np.abs(self.matrix - stretch).max() < 1e-9:
            return cv2.resize(self.pixels, size)
        # The matrix maps pixel corners, as labels do; OpenCV maps pixel centres.
        centred = translation(-0.5, -0.5) @ self.matrix @ translation(0.5, 0.5)
        return cv2.warpAffine(self.pixels, centred[:2], size)


def apply_warp(sample: Sample) -> Sample:
    """If the sample's image is still a Warp, replace it with the resampled pixels."""
    if isinstance(sample.get("image"), Warp):
        sample["image"] = sample["image"].draw()
    return sample


class Geometric(ABC):
    """A process that may leave its image as a Warp, so that several in a row resample it once."""

    @abstractmethod
    def compose(self, sample: Sample) -> Sample: ...

    def __call__(self, sample: Sample) -> Sample:
        return apply_warp(self.compose(sample))
