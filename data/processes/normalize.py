"""From pixels to the model's input."""

from dataclasses import dataclass

from concern.imaging.pixels import Style
from concern.narrow import Narrow
from concern.roles import Sample
from data.images import pixels_of
from data.processes.narrowing import Narrowing


@dataclass
class NormalizeImage(Narrowing):
    """Turn a BGR image into a float tensor of shape (3, height, width).

    Args:
        style: `db` subtracts DB's means and divides by 255. `imagenet` is what pretrained backbones expect.
    """

    style: Style = "db"

    def narrowly(self, sample: Sample) -> Sample:
        sample["image"] = Narrow(pixels_of(sample, self), self.style)
        if self.style != "db":
            sample["normalization"] = self.style  # for the visualizer to undo
        return sample
