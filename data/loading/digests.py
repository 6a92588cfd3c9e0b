"""A number that tells whether two samples or states are equal, also from one run to the next."""

import zlib
from collections import deque
from collections.abc import Mapping, Set
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

PLAIN = (bool, int, float, complex, str, bytes, type(None), range, PurePath, np.generic)


def digest(value: Any, depth: int = 12) -> int:
    """Objects of other types count by their type alone, as their `repr` may hold an address."""
    if isinstance(value, PLAIN):
        return zlib.crc32(repr(value).encode(errors="replace"))
    if isinstance(value, Image.Image):  # its pixels may not have been decoded yet
        return digest(value.size)
    if isinstance(value, torch.Tensor | np.ndarray):
        return zlib.crc32(raw_bytes(value).data)
    if not depth:
        return 0
    if isinstance(value, Mapping):
        value = list(value.items())
    elif is_dataclass(value):
        value = list(getattr(value, "__dict__", {}).items())
    if not isinstance(value, list | tuple | deque | Set):
        return digest(type(value).__name__)
    items = [digest(item, depth - 1) for item in value]
    return digest(str(sorted(items) if isinstance(value, Set) else items))


def raw_bytes(array: Any) -> np.ndarray:
    """A tensor's or array's values as a flat array of bytes, which is a view where possible."""
    if isinstance(array, torch.Tensor):
        if not is_dense(array):
            return np.zeros(0, np.uint8)
        flat = array.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        # A lone value counts as contiguous whatever its stride, which `view` refuses.
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy()
    array = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.hasobject:
        array = np.array([digest(item) for item in array.tolist()], np.uint32)
    return array.view(np.uint8)


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not (is_special or torch.nn.parameter.is_lazy(tensor))
