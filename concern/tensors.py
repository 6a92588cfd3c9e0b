"""Tensors inside nested batches."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from concern.imaging.uint8 import Uint8Batch, to_float
from concern.seeding import CPU

LEAVES = frozenset({np.ndarray, str, int, float, bool, type(None)})  # a batch may list hundreds of them
INLINE_BYTES = 64 << 10  # CUDA copies this much from ordinary memory without waiting for the GPU


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if type(value) in LEAVES:
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) is list:
        return [map_tensors(item, change) for item in value]
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_tensors(getattr(value, field.name), change))
        return instance
    return value


def map_values(change: Callable[[Any], Any], state: Any) -> Any:
    """Apply `change` to all that is not a dict, a list or a tuple."""
    if isinstance(state, dict):
        changed = copy.copy(state)  # with any `_metadata`
        changed.update({key: map_values(change, item) for key, item in state.items()})
        return changed
    if type(state) in (list, tuple):
        return type(state)(map_values(change, item) for item in state)
    return change(state)


def to_device(batch: Any, device: torch.device) -> Any:
    if device != CPU:
        batch = map_tensors(batch, lambda tensor: moved(tensor, device))
    return expanded(batch)


def expanded(batch: Any) -> Any:
    """With floats in place of the compact forms in which images and maps travel."""
    return to_float(batch) if type(batch) is Uint8Batch else batch


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        # Only from pinned memory is a larger copy asynchronous. Workers' batches are pinned already.
        source = tensor.pin_memory() if host_bytes(tensor) > INLINE_BYTES else tensor
        return source.to(device, non_blocking=True)
    return tensor.to(device)


def host_bytes(tensor: torch.Tensor) -> int:
    """The size of a dense tensor on the CPU, and 0 for any other."""
    return tensor.nbytes if tensor.is_cpu and tensor.layout == torch.strided else 0


def identical(one: torch.Tensor, other: Any) -> bool:
    """Whether they have the same bits, so NaN equals NaN."""
    if not isinstance(other, torch.Tensor) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(raw_bytes(one), raw_bytes(other))


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All that a tensor holds, as one row of bytes. A sparse tensor gives its indices and its values."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return raw_bytes(tensor.dequantize())
    if tensor.is_nested:
        return torch.cat([raw_bytes(part) for part in tensor.unbind()])
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return torch.cat([raw_bytes(sparse.indices()), raw_bytes(sparse.values())])
    row = tensor.new_empty(tensor.numel())
    row.view(tensor.shape).copy_(tensor)
    return row.view(torch.uint8)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, collect)
    return found


def bytes_in(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))
