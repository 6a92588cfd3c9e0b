"""From pixels to the model's input."""

import numpy as np
import torch

from concern.roles import Sample

# DB subtracts these RGB means from B, G and R. That is a slip, but its trained weights depend on it.
MEANS = np.array([122.67891434, 116.66876762, 104.00698793], dtype=np.float32)


class NormalizeImage:
    """Turn a BGR image into a float tensor of shape (3, height, width), centred and divided by 255."""

    def __call__(self, sample: Sample) -> Sample:
        planes = sample["image"].transpose(2, 0, 1).astype(np.float32, order="C")
        planes -= MEANS[:, None, None]
        planes /= 255
        sample["image"] = torch.from_numpy(planes)
        return sample
