"""Joining detection samples into a batch."""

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
        return collate_images(samples, ["image"])


def collate(samples: list[Sample]) -> dict[str, Any]:
    """The detection datasets' default: as ICDARCollectFN, with the target maps stacked too."""
    return collate_images(samples, ["image", *(key for key in TARGET_MAPS if key in samples[0])])


collate.accepts_uint8 = True  # type: ignore[attr-defined]


def collate_images(samples: list[Sample], keys: list[str]) -> dict[str, Any]:
    batch = collate_uint8(samples, keys, maps=[key for key in keys if key in TARGET_MAPS])
    if isinstance(images := batch["image"], list):
        if not isinstance(images[0], torch.Tensor):
            raise InputError("the images are not tensors yet; end `processes` with NormalizeImage")
        if len(set(sizes := [tuple(image.shape[-2:]) for image in images])) > 1:
            batch["unpadded"] = sizes
    batch.update({key: stack_padded(batch[key]) for key in keys if isinstance(batch[key], list)})
    return batch


def stack_padded(maps: list[Any]) -> torch.Tensor:
    if all(isinstance(one, np.ndarray) and one.shape == maps[0].shape for one in maps):
        return stack_arrays(maps)
    tensors = [torch.as_tensor(one) for one in maps]
    height, width = (max(tensor.shape[axis] for tensor in tensors) for axis in (-2, -1))
    margins = [(0, width - tensor.shape[-1], 0, height - tensor.shape[-2]) for tensor in tensors]
    pairs = zip(tensors, margins, strict=True)
    return torch.stack([functional.pad(one, margin) if any(margin) else one for one, margin in pairs])
