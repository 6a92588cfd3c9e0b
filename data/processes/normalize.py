"""Turning a sample's pixels into the model's input."""

from dataclasses import dataclass

from concern.imaging.pixels import Style
from concern.imaging.uint8_array import Uint8Array
from concern.roles import Sample
from data.processes.base import pixels_of
from data.processes.uint8 import Uint8Process


@dataclass
class NormalizeImage(Uint8Process):
    """Turn a BGR image into a float tensor of shape (3, height, width).

    Args:
        style: `db` subtracts DB's means and divides by 255. `imagenet` is what pretrained backbones expect.
    """

    style: Style = "db"

    def apply_uint8(self, sample: Sample) -> Sample:
        """Mark the sample's `image` to be normalised in `style`. The arithmetic is done when it is needed."""
        sample["image"] = Uint8Array(pixels_of(sample, self), self.style)
        if self.style != "db":
            sample["normalization"] = self.style  # A visualizer needs this to undo the normalisation.
        return sample
