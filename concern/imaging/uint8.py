"""Batches whose images and masks stay uint8 until they are on the device.

uint8 is a quarter of the size of float32, so there is less to copy from the workers and to the GPU. A data
process wraps its result in a Uint8Array, `collate_uint8` joins those into a Uint8Stack, and
`concern.tensors.to_device` moves the batch and then calls `to_float`. A worker sends target maps that are
mostly constant as run-length encoded PackedMaps, which are smaller still.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.imaging.pixels import NORMALIZATIONS, normalize_all
from concern.imaging.run_lengths import PackedMaps
from concern.imaging.uint8_array import Uint8Array

# A batch keeps its PackedMaps under this key. The keys of the packed maps hold None until `to_float`.
PACKED = "packed maps"


@dataclass
class Uint8Stack:
    """The uint8 images or masks of one batch, which have one shape and one style of normalisation.

    In a data worker, `values` is one stacked tensor, so that only one tensor is sent. In the main process it
    is a list, which saves a copy, since `to_float` stacks the values anyway. `style` is None for masks.
    """

    values: Tensor | list[Tensor]
    style: str | None

    @classmethod
    def of(cls, items: Sequence[Any]) -> "Uint8Stack | None":
        """Join Uint8Arrays into a Uint8Stack, or return None if `items` cannot be joined.

        All items must be Uint8Arrays with uint8 values, the same shape and the same normalisation style.
        """
        if not all(isinstance(item, Uint8Array) and item.values.dtype == np.uint8 for item in items):
            return None
        if len({(item.style, item.values.shape) for item in items}) > 1:
            return None
        arrays = [np.require(item.values, requirements=["C", "W"]) for item in items]
        in_worker = torch.utils.data.get_worker_info()
        values = stack_arrays(arrays) if in_worker else [torch.from_numpy(array) for array in arrays]
        return cls(values, items[0].style)

    def pin_memory(self) -> "Uint8Stack":
        """Return a copy in pinned memory, or `self` if `values` is a list. torch's DataLoader calls this."""
        return replace(self, values=self.values.pin_memory()) if isinstance(self.values, Tensor) else self

    def to_float(self) -> Tensor:
        """Return the batch as one float32 tensor on its device. Images are normalised, and masks are cast."""
        if self.values[0].is_cpu:
            # NumPy allocates large arrays in huge pages, which is much faster than torch's allocation.
            arrays = [tensor.numpy() for tensor in self.values]
            if self.style:
                return torch.from_numpy(normalize_all(arrays, self.style))
            return torch.from_numpy(np.stack(arrays, dtype=np.float32))
        values = self.values if isinstance(self.values, Tensor) else torch.stack(self.values)
        return normalize_on_device(values, self.style) if self.style else values.float()


def normalize_on_device(images: Tensor, style: str) -> Tensor:
    """Return uint8 BGR images (count, height, width, 3) as normalised floats (count, 3, height, width).

    The subtraction of each mean also casts and reorders a channel. The division is a separate step, so that
    the result is rounded exactly as `normalize_all` rounds it on a CPU.
    """
    means, stds = mean_and_std(style, images.device)
    planes = images.new_empty(images.permute(0, 3, 1, 2).shape, dtype=torch.float32)
    channels = images.unbind(3)[NORMALIZATIONS[style].channels]
    for channel, mean, plane in zip(channels, means, planes.unbind(1), strict=True):
        torch.sub(channel, mean, out=plane)
    return planes.div_(stds)


@cache
def mean_and_std(style: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the means and the standard deviations of a style of normalisation, as tensors on `device`."""
    _, means, stds = NORMALIZATIONS[style]
    return torch.from_numpy(means).to(device), torch.from_numpy(stds).to(device)


def stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    """Stack arrays of one shape into a tensor. In a worker, they go straight into shared memory."""
    if torch.utils.data.get_worker_info():
        return torch.utils.data.default_collate([np.ascontiguousarray(array) for array in arrays])
    return torch.from_numpy(np.stack(arrays))


class Uint8Batch(dict[str, Any]):
    """A batch that may hold Uint8Stacks and PackedMaps. `to_device` turns it into a plain dict of floats."""


def collate_uint8(
    samples: list[dict[str, Any]], keys: Sequence[str], maps: Sequence[str] = ()
) -> dict[str, Any]:
    """Collate samples into a batch in which the values of `keys` stay uint8 or run-length encoded.

    Every other key gets a list of the samples' values, with any Uint8Array converted to floats. So does a key
    whose values cannot stay compact, for example because their shapes differ.

    Args:
        samples: The samples of the batch.
        keys: The keys whose Uint8Arrays are to be joined into a Uint8Stack.
        maps: The subset of `keys` whose values are mostly constant. A data worker may run-length encode
            these.
    """
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    compact_values: dict[str, Any] = {}
    # Samples without a Uint8Array may come from a user's collate function, which expects tensors back.
    may_pack = torch.utils.data.get_worker_info() and Uint8Array in map(type, samples[0].values())
    if may_pack and (packed_maps := pack_maps({key: columns[key] for key in maps})):
        compact_values = {**dict.fromkeys(packed_maps.shapes), PACKED: packed_maps}
    for key in keys:
        if key not in compact_values and (stack := Uint8Stack.of(columns[key])):
            compact_values[key] = stack
    for key in columns.keys() - compact_values.keys():
        columns[key] = [item.to_float() if isinstance(item, Uint8Array) else item for item in columns[key]]
    return Uint8Batch(columns | compact_values) if compact_values else columns


def pack_maps(columns: dict[str, list[Any]]) -> PackedMaps | None:
    """Run-length encode the entries of a batch that hold uint8 masks or float32 arrays.

    `columns` maps each key to the list of the samples' values. Decoding always gives float32, so only values
    that would reach the model as float32 anyway are encoded. The result is None if no entry is worth
    encoding.
    """
    maps_by_key = {}
    for key, items in columns.items():
        if all(isinstance(item, Uint8Array) and not item.style for item in items):
            maps_by_key[key] = [item.values for item in items]
        elif all(type(item) is np.ndarray and item.dtype == np.float32 for item in items):
            maps_by_key[key] = items
    return PackedMaps.of(maps_by_key)


def to_float(values: dict[str, Any]) -> dict[str, Any]:
    """Return a batch or a sample with each Uint8Array, Uint8Stack and PackedMaps converted to floats.

    A Uint8Batch becomes a new plain dict, and a plain dict is changed in place.
    """
    if type(values) is Uint8Batch:
        # A batch that joins the batches of several loaders holds a Uint8Batch for each.
        values = {
            key: to_float(value) if type(value) is Uint8Batch else value for key, value in values.items()
        }
        if packed_maps := values.pop(PACKED, None):
            values |= packed_maps.to_float()
    for key, value in values.items():
        if isinstance(value, Uint8Array | Uint8Stack):
            values[key] = value.to_float()
    return values
