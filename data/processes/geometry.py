"""Moving an image that has no labels to move with it."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from concern.config.bounds import Fraction, Side
from concern.errors import InputError
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample
from data.files.images import pixels_of
from data.processes.warp import Geometric, Warp


def unlabelled_image(sample: Sample, process: object) -> Warp:
    if sample.keys() & {"lines", "polys", "polygons"}:
        raise InputError(
            f"{type(process).__name__} would leave the polygons behind; use AugmentDetectionData"
        )
    return sample["image"] if isinstance(sample["image"], Warp) else Warp.of(pixels_of(sample, process))


@dataclass
class ResizeToFill(Geometric):
    """Scale an image until it covers `size`, and keep the middle.

    Args:
        size: Width and height.
    """

    size: tuple[Side, Side]

    def compose(self, sample: Sample) -> Sample:
        pixels = unlabelled_image(sample, self).draw()
        height, width = pixels.shape[:2]
        scale = max(self.size[0] / width, self.size[1] / height)
        columns, rows = (max(round(side / scale), 1) for side in self.size)
        top, left = (height - rows) // 2, (width - columns) // 2
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR  # a warp would alias a large photograph
        middle = pixels[top : top + rows, left : left + columns]
        sample["image"] = cv2.resize(middle, tuple(self.size), interpolation=method)
        return sample


@dataclass
class JitterGeometry(Geometric):
    """Turn, scale, shift and mirror an image at random, within its own frame.

    Args:
        rotate: The most degrees, either way.
        scale: The largest change of size, as a share of it.
        shift: The longest move, as a share of each side.
        mirror: The chance of a flip from left to right.
    """

    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    scale: Annotated[float, Field(ge=0, lt=1)] = 0
    shift: Fraction = 0
    mirror: Fraction = 0

    def compose(self, sample: Sample) -> Sample:
        image = unlabelled_image(sample, self)
        turn, grow, right, down, coin = sample["rng"].uniform(-1, 1, 5)
        rotation = np.vstack(
            [cv2.getRotationMatrix2D((0, 0), turn * self.rotate, 1 + grow * self.scale), (0, 0, 1)]
        )
        flip = scaling(-1 if abs(coin) < self.mirror else 1, 1)
        back = translation(image.width * (0.5 + right * self.shift), image.height * (0.5 + down * self.shift))
        matrix = back @ rotation @ flip @ translation(-image.width / 2, -image.height / 2)
        sample["image"] = image.then(matrix, image.width, image.height)
        return sample
