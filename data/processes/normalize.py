"""From pixels to the model's input."""

from dataclasses import dataclass

import torch

from concern.pixels import Style, normalize
from concern.roles import Sample
from data.images import pixels_of


@dataclass
class NormalizeImage:
    """Turn a BGR image into a float tensor of shape (3, height, width).

    Args:
        style: `db` subtracts DB's means and divides by 255. `imagenet` is what pretrained backbones expect.
    """

    style: Style = "db"

    def __call__(self, sample: Sample) -> Sample:
        sample["image"] = torch.from_numpy(normalize(pixels_of(sample, self), self.style))
        if self.style != "db":
            sample["normalization"] = self.style  # for the visualizer to undo
        return sample
