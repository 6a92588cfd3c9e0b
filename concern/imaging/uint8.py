"""Images and masks that stay uint8 until their batch is on the device.

uint8 is a quarter of the size of float32, so there is less to copy from the workers and to the GPU.
A process wraps its result in a Uint8Array, `collate_uint8` joins those into a Uint8Stack, and
`concern.tensors.to_device` moves the batch and then calls `to_float`. From a worker, maps that are mostly
constant travel as PackedMaps, which are smaller still.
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

PACKED = "packed maps"  # the key of a batch's PackedMaps, whose own keys hold None until `to_float`


@dataclass
class Uint8Stack:
    """A batch of Uint8Arrays of one shape and style.

    A worker stacks them, to send one tensor. The main process keeps a list, which saves a copy:
    `to_float` stacks them anyway.
    """

    values: Tensor | list[Tensor]
    style: str | None

    @classmethod
    def of(cls, items: Sequence[Any]) -> "Uint8Stack | None":
        """None unless all the items are Uint8Arrays of one shape and style, and really hold uint8."""
        if not all(isinstance(one, Uint8Array) and one.values.dtype == np.uint8 for one in items):
            return None
        if len({(one.style, one.values.shape) for one in items}) > 1:
            return None
        arrays = [np.require(one.values, requirements=["C", "W"]) for one in items]
        in_worker = torch.utils.data.get_worker_info()
        values = stack_arrays(arrays) if in_worker else [torch.from_numpy(array) for array in arrays]
        return cls(values, items[0].style)

    def pin_memory(self) -> "Uint8Stack":
        return replace(self, values=self.values.pin_memory()) if isinstance(self.values, Tensor) else self

    def to_float(self) -> Tensor:
        if self.values[0].is_cpu:
            # NumPy allocates large arrays in huge pages, which is much faster than torch's allocation.
            arrays = [one.numpy() for one in self.values]
            if self.style:
                return torch.from_numpy(normalize_all(arrays, self.style))
            return torch.from_numpy(np.stack(arrays, dtype=np.float32))
        values = self.values if isinstance(self.values, Tensor) else torch.stack(self.values)
        return normalize_on_device(values, self.style) if self.style else values.float()


def normalize_on_device(images: Tensor, style: str) -> Tensor:
    """The subtraction also casts and reorders. The division stays apart, to round as it does on a CPU."""
    means, stds = mean_and_std(style, images.device)
    planes = images.new_empty(images.permute(0, 3, 1, 2).shape, dtype=torch.float32)
    channels = images.unbind(3)[NORMALIZATIONS[style].channels]
    for channel, mean, plane in zip(channels, means, planes.unbind(1), strict=True):
        torch.sub(channel, mean, out=plane)
    return planes.div_(stds)


@cache
def mean_and_std(style: str, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(one).to(device) for one in NORMALIZATIONS[style][1:]]


def stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    """In a worker, torch stacks straight into shared memory."""
    if torch.utils.data.get_worker_info():
        return torch.utils.data.default_collate([np.ascontiguousarray(one) for one in arrays])
    return torch.from_numpy(np.stack(arrays))


class Uint8Batch(dict[str, Any]):
    """A batch that may hold Uint8Stacks and PackedMaps. `to_device` turns it into a plain one."""


def collate_uint8(
    samples: list[dict[str, Any]], keys: Sequence[str], maps: Sequence[str] = ()
) -> dict[str, Any]:
    """Make a Uint8Stack for each of `keys` where possible. Every other key gets a list, with floats.

    `maps` are those of `keys` that are mostly constant.
    """
    lists = {key: [sample[key] for sample in samples] for key in samples[0]}
    compact: dict[str, Any] = {}
    # Samples without a Uint8Array may come from a user's collate function, which expects tensors back.
    may_pack = torch.utils.data.get_worker_info() and Uint8Array in map(type, samples[0].values())
    if may_pack and (packed := pack({key: lists[key] for key in maps})):
        compact = {**dict.fromkeys(packed.shapes), PACKED: packed}
    compact |= {key: stack for key in keys if key not in compact and (stack := Uint8Stack.of(lists[key]))}
    for key in lists.keys() - compact.keys():
        lists[key] = [one.to_float() if isinstance(one, Uint8Array) else one for one in lists[key]]
    return Uint8Batch(lists | compact) if compact else lists


def pack(lists: dict[str, list[Any]]) -> PackedMaps | None:
    """Of the lists that would become stacks of float32."""
    stacks = {}
    for key, items in lists.items():
        if all(isinstance(one, Uint8Array) and not one.style for one in items):
            stacks[key] = [one.values for one in items]
        elif all(type(one) is np.ndarray and one.dtype == np.float32 for one in items):
            stacks[key] = items
    return PackedMaps.of(stacks)


def to_float(values: dict[str, Any]) -> dict[str, Any]:
    """Convert every Uint8Array and Uint8Stack in a batch to floats. A plain dict changes in place."""
    if type(values) is Uint8Batch:
        # One that joins the batches of several loaders holds others.
        values = {key: to_float(one) if type(one) is Uint8Batch else one for key, one in values.items()}
        if packed := values.pop(PACKED, None):
            values |= packed.to_float()
    for key, value in values.items():
        if isinstance(value, Uint8Array | Uint8Stack):
            values[key] = value.to_float()
    return values
