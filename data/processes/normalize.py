"""From pixels to the model's input."""

import numpy as np
import torch

from concern.pixels import MEANS
from concern.roles import Sample


class NormalizeImage:
    """Turn a BGR image into a float tensor of shape (3, height, width), centred and divided by 255."""

    def __call__(self, sample: Sample) -> Sample:
        planes = sample["image"].transpose(2, 0, 1).astype(np.float32, order="C")
        planes -= MEANS
        planes /= 255
        sample["image"] = torch.from_numpy(planes)
        return sample
