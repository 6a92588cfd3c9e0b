"""Random changes of colour and sharpness. They cost least after the crop."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from concern.config.bounds import Fraction
from concern.roles import Sample
from data.files.images import pixels_of

GREY = np.array([0.114, 0.587, 0.299])  # the weights of B, G and R in brightness


@dataclass(kw_only=True)
class ColorJitter:
    """Change an image's colours, in one pass over its pixels.

    Args:
        brightness: The factor is drawn from 1 ± this.
        contrast: The same, about the image's mean.
        saturation: The same, about each pixel's grey.
        hue: The most that colours turn about the grey axis, as a fraction of a full turn.
    """

    brightness: Fraction = 0.125
    contrast: Fraction = 0.0
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __call__(self, sample: Sample) -> Sample:
        image = pixels_of(sample, self)
        spread = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        brightness, contrast, saturation, turn = sample["rng"].uniform(-spread, spread) + np.array(
            [1, 1, 1, 0]
        )
        rotation = cv2.Rodrigues(np.full(3, 2 * np.pi * turn / np.sqrt(3)))[0]
        mix = (saturation * np.eye(3) + (1 - saturation) * GREY) @ rotation
        lift = np.full(3, (1 - contrast) * GREY @ cv2.mean(image)[:3])
        sample["image"] = cv2.transform(image, brightness * np.column_stack([contrast * mix, lift]))
        return sample


@dataclass(kw_only=True)
class RandomBlur:
    """Blur some images.

    Args:
        p: The chance of blurring.
        sigma: The range of the Gaussian's standard deviation, in pixels.
    """

    p: Fraction = 0.3
    sigma: tuple[Annotated[float, Field(gt=0, le=100)], Annotated[float, Field(gt=0, le=100)]] = (0.3, 1.5)

    def __call__(self, sample: Sample) -> Sample:
        image, rng = pixels_of(sample, self), sample["rng"]
        if rng.random() < self.p:
            sample["image"] = cv2.GaussianBlur(image, (0, 0), rng.uniform(min(self.sigma), max(self.sigma)))
        return sample
