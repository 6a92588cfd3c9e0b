"""Finding, moving and comparing the tensors inside nested batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from concern.imaging.uint8 import Uint8Batch, to_float
from concern.nested import KeyPath, children_of, is_named_tuple, leaves, map_leaves, with_children
from concern.seeding import CPU

# A batch may list hundreds of values of these types, so they are recognised first.
COMMON_LEAF_TYPES = frozenset({np.ndarray, str, int, float, bool, type(None)})
INLINE_BYTES = 64 << 10  # CUDA copies up to this many bytes from unpinned memory without a GPU sync.


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of a nested value in which each tensor is replaced by `change(tensor)`.

    This runs at every step. So, unlike `map_leaves`, it builds no paths and has shortcuts for common types.
    """
    if type(value) in COMMON_LEAF_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) is list:
        return [map_tensors(item, change) for item in value]
    if type(value) is tuple:
        return tuple([map_tensors(item, change) for item in value])
    if type(value) is Uint8Batch:
        return Uint8Batch({key: map_tensors(item, change) for key, item in value.items()})
    children = children_of(value)
    if children is None:
        return value
    return with_children(value, {key: map_tensors(child, change) for key, child in children.items()})


def map_values(change: Callable[[Any], Any], state: Any) -> Any:
    """Return a copy of a nested state dict in which each leaf is replaced by `change(leaf)`.

    Only dicts, lists and plain tuples are descended into. Anything else, even a dataclass, is a leaf.
    """

    def is_leaf(value: Any) -> bool:
        return not (isinstance(value, dict) or type(value) in (list, tuple))

    return map_leaves(state, lambda path, leaf: change(leaf), is_leaf)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors inside a nested value, in order."""
    tensors = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(value, collect)
    return tensors


def tensors_by_path(value: Any) -> dict[KeyPath, torch.Tensor]:
    """Return the tensors inside a nested value, each under the keys and indices that lead to it."""
    return {path: leaf for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def is_sequence_without_tensors(value: Any) -> bool:
    """Return whether the value is a list or an unnamed tuple with no tensor, such as a batch's file names.

    Use this as the `is_leaf` argument of `leaves` or `map_leaves` to treat such a list as a single value,
    since its length may vary with the batch size.
    """
    return isinstance(value, (list, tuple)) and not is_named_tuple(value) and not tensors_in(value)


def bytes_in(value: Any) -> int:
    """Return the total size in bytes of the tensors inside a nested value."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the batch's tensors to the device, and convert the images of a Uint8Batch to floats there."""
    if device != CPU:
        batch = map_tensors(batch, lambda tensor: move_tensor(tensor, device))
    return expand_to_floats(batch)


def expand_to_floats(batch: Any) -> Any:
    """Convert the uint8 images and packed maps of a Uint8Batch to floats. Return other batches unchanged."""
    return to_float(batch) if type(batch) is Uint8Batch else batch


def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on the device. A copy to a CUDA device is non-blocking."""
    if device.type == "cuda":
        # A larger copy is asynchronous only from pinned memory. Workers' batches are pinned already.
        source = tensor.pin_memory() if host_bytes(tensor) > INLINE_BYTES else tensor
        return source.to(device, non_blocking=True)
    return tensor.to(device)


def host_bytes(tensor: torch.Tensor) -> int:
    """Return the size in bytes of a strided tensor on the CPU, or 0 for any other tensor."""
    return tensor.nbytes if tensor.is_cpu and tensor.layout == torch.strided else 0


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor keeps its values as an ordinary strided array in memory.

    The result is False for a sparse, quantized, nested or meta tensor, and for a lazy module's uninitialised
    parameter.
    """
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not (is_special or torch.nn.parameter.is_lazy(tensor))


def is_identical(tensor: torch.Tensor, candidate: Any) -> bool:
    """Return whether `candidate` is a tensor with the shape, dtype and bits of `tensor`. NaN equals NaN."""
    if not isinstance(candidate, torch.Tensor):
        return False
    if tensor.shape != candidate.shape or tensor.dtype != candidate.dtype:
        return False
    return torch.equal(raw_bytes(tensor), raw_bytes(candidate))


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of the tensor's data as a flat uint8 tensor, with the indices too if it is sparse."""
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
