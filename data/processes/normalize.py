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
        style: `db` subtracts DBNet's means and divides by 255. `imagenet` suits pretrained backbones.
    """

    style: Style = "db"

    def apply_uint8(self, sample: Sample) -> Sample:
        """Wrap the sample's `image` in a Uint8Array, which defers normalising it until floats are needed."""
        sample["image"] = Uint8Array(pixels_of(sample, self), self.style)
        if self.style != "db":
            sample["normalization"] = self.style  # A visualizer needs this to undo the normalisation.
        return sample
