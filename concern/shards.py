"""Tensors of which each process holds a part. DTensor is slow to import, so that waits for a use."""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from concern.tensors import tensors_in


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def holds_shards(value: Any) -> bool:
    return any(map(is_sharded, tensors_in(value)))


def local(tensor: Any) -> Tensor:
    """This process's part, in the same memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, every process must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


class UnreadTensor(ABC):
    """Stands for a tensor in a sharded checkpoint, until it is known which part of it is needed."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read_into(self, target: Tensor) -> Tensor: ...


def placed_like(own: Any, saved: Any) -> Any:
    """A saved tensor as `own` is held: this process's shard of it, or else the whole."""
    is_tensor = isinstance(saved, Tensor | UnreadTensor)
    if is_tensor and is_sharded(own) and saved.shape == own.shape:
        return shard_of(saved, own.device_mesh, own.placements)
    if isinstance(saved, UnreadTensor):
        return saved.read_into(torch.empty(saved.shape, dtype=saved.dtype))
    return saved


def shard_of(saved: Tensor | UnreadTensor, mesh: Any, placements: Any) -> Tensor:
    """It sends no message, and reads no more of a file than it must."""
    from torch.distributed import tensor as dtensor

    if isinstance(saved, dtensor.DTensor):
        return saved
    shard = dtensor.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)
    if isinstance(saved, UnreadTensor):
        return saved.read_into(shard)
    part = saved.detach()
    for axis, placement in enumerate(placements):
        if placement.is_shard():  # as by torch.chunk, so the last processes may get less, or nothing
            length, dim = part.shape[placement.dim], placement.dim
            start = math.ceil(length / mesh.size(axis)) * mesh.get_local_rank(axis)
            part = part.narrow(dim, min(start, length), local(shard).shape[dim])
    local(shard).copy_(part)
    return shard


def state_placed_like(parameter: Any, saved: Any) -> Any:
    """The same for what an optimizer keeps for a parameter. Each process has all of a smaller statistic."""
    if is_sharded(parameter) and isinstance(saved, UnreadTensor) and saved.shape != parameter.shape:
        from torch.distributed.tensor import Replicate

        return shard_of(saved, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim)
    return placed_like(parameter, saved)
