"""Random changes of colour and sharpness. They cost least when they come after the crop."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from concern.config.bounds import Fraction
from concern.roles import Sample
from data.processes.base import SampleProcess, pixels_of

GREY_WEIGHTS = np.array([0.114, 0.587, 0.299])  # These are the weights of B, G and R in a pixel's luma.

BlurSigma = Annotated[float, Field(gt=0, le=100)]


@dataclass(kw_only=True)
class ColorJitter(SampleProcess):
    """Change an image's colours at random, in one pass over its pixels.

    Args:
        brightness: The brightness is multiplied by a factor within 1 ± this value.
        contrast: The distance from the image's mean grey is multiplied by a factor within 1 ± this value.
        saturation: Each pixel's distance from its own grey is multiplied by a factor within 1 ± this value.
        hue: The largest rotation of the hue, as a fraction of the full colour circle.
    """

    brightness: Fraction = 0.125
    contrast: Fraction = 0.0
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __call__(self, sample: Sample) -> Sample:
        """Return the sample with the brightness, contrast, saturation and hue of its `image` changed."""
        image = pixels_of(sample, self)
        spreads = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        neutral_values = np.array([1, 1, 1, 0])
        brightness, contrast, saturation, hue = sample["rng"].uniform(-spreads, spreads) + neutral_values
        # All four changes are linear, so they combine into one matrix and one shift for each pixel.
        hue_rotation = cv2.Rodrigues(np.full(3, 2 * np.pi * hue / np.sqrt(3)))[0]
        matrix = (saturation * np.eye(3) + (1 - saturation) * GREY_WEIGHTS) @ hue_rotation
        shift = np.full(3, (1 - contrast) * GREY_WEIGHTS @ cv2.mean(image)[:3])
        sample["image"] = cv2.transform(image, brightness * np.column_stack([contrast * matrix, shift]))
        return sample


@dataclass(kw_only=True)
class RandomBlur(SampleProcess):
    """Blur some of the images, chosen at random.

    Args:
        p: The probability that an image is blurred.
        sigma: The range of the Gaussian's standard deviation, in pixels.
    """

    p: Fraction = 0.3
    sigma: tuple[BlurSigma, BlurSigma] = (0.3, 1.5)

    def __call__(self, sample: Sample) -> Sample:
        """Apply a Gaussian blur to the sample's `image` with probability `p`, and return the sample."""
        image = pixels_of(sample, self)
        rng = sample["rng"]
        if rng.random() < self.p:
            sample["image"] = cv2.GaussianBlur(image, (0, 0), rng.uniform(min(self.sigma), max(self.sigma)))
        return sample
