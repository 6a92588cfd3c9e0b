"""Resizing and moving an image that has no polygons to move with it, as in classification."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from concern.config.bounds import Fraction, Side
from concern.errors import InputError
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample
from data.processes.base import pixels_of
from data.processes.warp import Geometric, Warp


def image_without_polygons(sample: Sample, process: object) -> Warp:
    """Return the sample's `image` as a Warp (an image with a pending affine transform).

    This is for a transform, `process`, that moves pixels but not labels. Raise an InputError if the sample
    has polygon labels, since they would no longer line up with the image.
    """
    if sample.keys() & {"lines", "polys", "polygons"}:
        raise InputError(
            f"{type(process).__name__} would leave the polygons behind; use AugmentDetectionData"
        )
    return sample["image"] if isinstance(sample["image"], Warp) else Warp.of(pixels_of(sample, process))


@dataclass
class ResizeToFill(Geometric):
    """Scale an image until it covers `size`, and crop the centre.

    Args:
        size: The width and height of the result.
    """

    size: tuple[Side, Side]

    def compose(self, sample: Sample) -> Sample:
        """Centre-crop the sample's `image` to the aspect ratio of `size`, and resize it to `size`."""
        pixels = image_without_polygons(sample, self).draw()
        height, width = pixels.shape[:2]
        scale = max(self.size[0] / width, self.size[1] / height)
        crop_width, crop_height = (max(round(side / scale), 1) for side in self.size)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        middle = pixels[top : top + crop_height, left : left + crop_width]
        # The resize is not deferred to a Warp, whose bilinear sampling would alias a large photograph.
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        sample["image"] = cv2.resize(middle, tuple(self.size), interpolation=interpolation)
        return sample


@dataclass
class JitterGeometry(Geometric):
    """Rotate, scale, shift and mirror an image at random. It keeps its width and height.

    Args:
        rotate: The largest rotation, in degrees either way.
        scale: The largest change of size, as a fraction of the size.
        shift: The largest shift, as a fraction of the width and of the height.
        mirror: The probability of a flip from left to right.
    """

    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    scale: Annotated[float, Field(ge=0, lt=1)] = 0
    shift: Fraction = 0
    mirror: Fraction = 0

    def compose(self, sample: Sample) -> Sample:
        """Add a random flip, rotation, scaling and shift to the sample's `image`, and return the sample.

        The image is left as a Warp, which records the affine transform without resampling the pixels yet.
        """
        image = image_without_polygons(sample, self)
        angle_draw, scale_draw, x_draw, y_draw, mirror_draw = sample["rng"].uniform(-1, 1, 5)
        angle, scale = angle_draw * self.rotate, 1 + scale_draw * self.scale
        rotation = np.vstack([cv2.getRotationMatrix2D((0, 0), angle, scale), (0, 0, 1)])
        flip = scaling(-1 if abs(mirror_draw) < self.mirror else 1, 1)
        to_origin = translation(-image.width / 2, -image.height / 2)
        to_new_centre = translation(
            image.width * (0.5 + x_draw * self.shift), image.height * (0.5 + y_draw * self.shift)
        )
        sample["image"] = image.then(to_new_centre @ rotation @ flip @ to_origin, image.width, image.height)
        return sample
