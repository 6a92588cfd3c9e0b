"""What labrig's data processes for single samples have in common."""

import numpy as np

from concern.errors import InputError
from concern.roles import Sample


class SampleProcess:
    """The base of the built-in data processes (transforms) that take one sample rather than a batch.

    The config check refuses any subclass under `train.device_processes`, where it would be given batches.
    """


def pixels_of(sample: Sample, process: object) -> np.ndarray:
    """Return the sample's `image` as a NumPy array, for the transform `process` to work on.

    Raise an InputError that names `process` if the image is anything else, as it is after NormalizeImage.
    """
    if not isinstance(sample["image"], np.ndarray):
        raise InputError(f"{type(process).__name__} needs pixels, not a tensor; put it before NormalizeImage")
    return sample["image"]
