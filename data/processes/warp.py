"""Affine transforms that are multiplied together first, so that an image is resampled only once."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from concern.config.bounds import MAX_IMAGE_SIDE
from concern.errors import InputError
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample
from data.processes.base import SampleProcess


@dataclass(frozen=True)
class Warp:
    """An image with a pending affine transform, so that several transforms need only one resampling.

    The 3 × 3 `matrix` maps `pixels` onto an output canvas of `width` × `height`. `draw` does the resampling.
    """

    pixels: np.ndarray
    matrix: np.ndarray
    width: int
    height: int
    blur: float = 0.0  # The canvas is then blurred by a Gaussian with this sigma, in pixels.

    @classmethod
    def of(cls, image: "np.ndarray | Warp") -> "Warp":
        """Wrap an array in a Warp with the identity transform. A Warp is returned as it is."""
        if isinstance(image, Warp):
            return image
        return cls(image, np.eye(3), image.shape[1], image.shape[0])

    def then(self, matrix: np.ndarray, width: int, height: int, blur: float = 0.0) -> "Warp":
        """Return a new Warp with the 3 × 3 affine `matrix` applied after this Warp's transform.

        `width` and `height` are the new output size, and `blur` is the sigma of a further Gaussian blur.
        """
        # The earlier blur is scaled along with the image. Two Gaussian blurs add up as their variances do.
        scale = math.sqrt(abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]))
        return Warp(self.pixels, matrix @ self.matrix, width, height, math.hypot(self.blur * scale, blur))

    def draw(self) -> np.ndarray:
        """Apply the pending transform and blur, and return the image as a new array."""
        canvas = self.resample()
        return cv2.GaussianBlur(canvas, (0, 0), self.blur) if self.blur > 0.01 else canvas

    def resample(self) -> np.ndarray:
        """Apply the pending affine transform, but not the blur. Areas outside the source are black."""
        size = (self.width, self.height)
        if max(size) > MAX_IMAGE_SIDE:
            raise InputError(f"an image was resized to {size}; no side may pass {MAX_IMAGE_SIDE} pixels")
        plain_resize = scaling(self.width / self.pixels.shape[1], self.height / self.pixels.shape[0])
        if np.abs(self.matrix - plain_resize).max() < 1e-9:
            return cv2.resize(self.pixels, size)
        # For `matrix` and the labels, (0, 0) is the first pixel's corner. For OpenCV it is its centre.
        centre_matrix = translation(-0.5, -0.5) @ self.matrix @ translation(0.5, 0.5)
        return cv2.warpAffine(self.pixels, centre_matrix[:2], size)


def apply_warp(sample: Sample) -> Sample:
    """Resample the sample's `image` if it is a Warp (a pending affine transform), and return the sample."""
    if isinstance(sample.get("image"), Warp):
        sample["image"] = sample["image"].draw()
    return sample


class Geometric(SampleProcess, ABC):
    """A data process that may defer resampling, so that several in a row resample the image only once."""

    @abstractmethod
    def compose(self, sample: Sample) -> Sample:
        """Transform the sample and return it.

        In both the argument and the result, `image` may be a Warp, whose affine transform is not yet applied.
        """

    def __call__(self, sample: Sample) -> Sample:
        """Return the changed sample, with its `image` resampled to real pixels."""
        return apply_warp(self.compose(sample))
