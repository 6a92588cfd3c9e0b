"""Collating detection samples into a batch."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from concern.errors import InputError
from concern.imaging.uint8 import collate_uint8, stack_arrays
from concern.roles import Sample

TARGET_MAPS = ("gt", "mask", "thresh_map", "thresh_mask")


class ICDARCollectFN:
    """Stack `image` and keep a list for every other key.

    Images of mixed sizes are padded at the right and bottom, and `unpadded` holds their heights and widths.
    """

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        """Return a batch with `image` stacked, and a list for every other key."""
        return collate_images(samples, ["image"])


def collate(samples: list[Sample]) -> dict[str, Any]:
    """Return a batch with `image` and the target maps stacked, and a list for every other key.

    This is the default collate function of the detection datasets.
    """
    return collate_images(samples, ["image", *(key for key in TARGET_MAPS if key in samples[0])])


collate.accepts_uint8 = True  # type: ignore[attr-defined]


def collate_images(samples: list[Sample], stacked_keys: list[str]) -> dict[str, Any]:
    """Return a batch in which the values of `stacked_keys` are stacked, and every other key has a list.

    The stacked values stay in uint8 where possible. Images of mixed sizes are padded, and the batch then gets
    the key `unpadded`, with each image's height and width before padding.
    """
    batch = collate_uint8(samples, stacked_keys, maps=[key for key in stacked_keys if key in TARGET_MAPS])
    images = batch["image"]
    if isinstance(images, list):
        if not isinstance(images[0], torch.Tensor):
            raise InputError("the images are not tensors yet; end `processes` with NormalizeImage")
        sizes = [tuple(image.shape[-2:]) for image in images]
        if len(set(sizes)) > 1:
            batch["unpadded"] = sizes
    for key in stacked_keys:
        if isinstance(batch[key], list):
            batch[key] = stack_padded(batch[key])
    return batch


def stack_padded(maps: list[Any]) -> torch.Tensor:
    """Stack arrays or tensors, after padding each with zeros at the right and bottom to the largest size."""
    if all(isinstance(array, np.ndarray) and array.shape == maps[0].shape for array in maps):
        return stack_arrays(maps)
    tensors = [torch.as_tensor(array) for array in maps]
    height = max(tensor.shape[-2] for tensor in tensors)
    width = max(tensor.shape[-1] for tensor in tensors)
    padded_tensors = []
    for tensor in tensors:
        padding = (0, width - tensor.shape[-1], 0, height - tensor.shape[-2])
        padded_tensors.append(functional.pad(tensor, padding) if any(padding) else tensor)
    return torch.stack(padded_tensors)
