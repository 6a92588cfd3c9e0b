"""Handling sharded tensors (DTensors), of which each rank holds one shard.

DTensor is slow to import, so it is imported only by the functions that make one.
"""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from concern.tensors import tensors_in


def is_sharded(value: Any) -> bool:
    """Return whether `value` is a DTensor, without the slow import of torch.distributed.tensor."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def has_shards(value: Any) -> bool:
    """Return whether a DTensor is anywhere inside `value`, however deeply it is nested."""
    return any(map(is_sharded, tensors_in(value)))


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's shard of a DTensor, as a view of the same memory.

    A plain tensor is returned as it is.
    """
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def full_tensor(tensor: Any) -> Tensor:
    """Return the full tensor of a DTensor, detached. A plain tensor is returned as it is.

    For a DTensor this gathers the shards, so every rank must call it.
    """
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


class UnreadTensor(ABC):
    """A placeholder for a tensor in a sharded checkpoint, which is read once the needed shard is known."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read_into(self, target: Tensor) -> Tensor:
        """Fill `target` from the checkpoint and return it. For a DTensor, only the local shard is read."""


def place_like(template: Any, saved: Any) -> Any:
    """Return the checkpoint value `saved`, sharded in the same way as the live tensor `template`.

    That applies if `template` is a DTensor of the same shape. Otherwise a tensor is returned unsharded, and
    is read from disk if it is an UnreadTensor. Any other value is returned unchanged.
    """
    is_tensor = isinstance(saved, Tensor | UnreadTensor)
    if is_tensor and is_sharded(template) and saved.shape == template.shape:
        return shard_of(saved, template.device_mesh, template.placements)
    if isinstance(saved, UnreadTensor):
        return saved.read_into(torch.empty(saved.shape, dtype=saved.dtype))
    return saved


def shard_of(saved: Tensor | UnreadTensor, mesh: Any, placements: Any) -> Tensor:
    """Return the full tensor `saved` as a DTensor with this device mesh and these placements.

    Each rank extracts its own shard, so there is no communication, and only that shard of an UnreadTensor is
    read from disk. A DTensor is returned unchanged.
    """
    from torch.distributed import tensor as dtensor

    if isinstance(saved, dtensor.DTensor):
        return saved
    shard = dtensor.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)
    if isinstance(saved, UnreadTensor):
        return saved.read_into(shard)
    local_shard(shard).copy_(saved.detach()[local_slices(shard)])
    return shard


def local_slices(sharded: Any) -> tuple[slice, ...]:
    """Return the index that selects, from a full tensor, this rank's shard of the DTensor `sharded`."""
    ranges = list(map(range, sharded.shape))
    mesh = sharded.device_mesh
    for axis, placement in enumerate(sharded.placements):
        if placement.is_shard():  # As with torch.chunk, the last ranks may get fewer rows, or none.
            size = math.ceil(len(ranges[placement.dim]) / mesh.size(axis))
            start = size * mesh.get_local_rank(axis)
            ranges[placement.dim] = ranges[placement.dim][start : start + size]
    return tuple(slice(indices.start, indices.stop) for indices in ranges)


def place_state_like(parameter: Any, saved: Any) -> Any:
    """Return an entry of an optimizer's saved state for `parameter`, sharded as the parameter is.

    An entry whose shape differs from the parameter's, such as a per-row statistic, is not split: every rank
    gets all of it.
    """
    if is_sharded(parameter) and isinstance(saved, UnreadTensor) and saved.shape != parameter.shape:
        from torch.distributed.tensor import Replicate

        return shard_of(saved, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim)
    return place_like(parameter, saved)
