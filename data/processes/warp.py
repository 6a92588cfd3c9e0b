"""Geometry that is composed before pixels move."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from concern.bounds import LARGEST_SIDE
from concern.errors import InputError
from concern.geometry import scaling, translation
from concern.roles import Sample


@dataclass(frozen=True)
class Warp:
    """An image still to be drawn: `pixels`, mapped by `matrix` onto a canvas of `width` × `height`."""

    pixels: np.ndarray
    matrix: np.ndarray
    width: int
    height: int

    @classmethod
    def of(cls, image: "np.ndarray | Warp") -> "Warp":
        return image if isinstance(image, Warp) else cls(image, np.eye(3), image.shape[1], image.shape[0])

    def then(self, matrix: np.ndarray, width: int, height: int) -> "Warp":
        return Warp(self.pixels, matrix @ self.matrix, width, height)

    def draw(self) -> np.ndarray:
        size = (self.width, self.height)
        if max(size) > LARGEST_SIDE:
            raise InputError(f"an image was resized to {size}; no side may pass {LARGEST_SIDE} pixels")
        stretch = scaling(self.width / self.pixels.shape[1], self.height / self.pixels.shape[0])
        if np.abs(self.matrix - stretch).max() < 1e-9:
            return cv2.resize(self.pixels, size)
        # The matrix maps pixel corners, as labels do; OpenCV maps pixel centres.
        centred = translation(-0.5, -0.5) @ self.matrix @ translation(0.5, 0.5)
        return cv2.warpAffine(self.pixels, centred[:2], size)


def drawn(sample: Sample) -> Sample:
    """The sample with real pixels as its image."""
    if isinstance(sample.get("image"), Warp):
        sample["image"] = sample["image"].draw()
    return sample


class Geometric(ABC):
    """A process that may leave its image as a Warp, so that a run of them resamples the pixels once."""

    @abstractmethod
    def compose(self, sample: Sample) -> Sample: ...

    def __call__(self, sample: Sample) -> Sample:
        return drawn(self.compose(sample))
