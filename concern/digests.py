"""Digests: checksums for comparing values by content, even across processes and runs."""

import itertools
import zlib
from collections import OrderedDict, deque
from collections.abc import Mapping, Set
from dataclasses import is_dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from concern.attributes import SCALAR_TYPES, stored_attributes
from concern.snapshots import GENERATOR_TYPES, generator_state
from concern.tensors import is_dense, raw_bytes

MAX_DEPTH = 12

# A thorough digest caches `id(object): (object, digest)`. The reference to the object stops Python from
# reusing its id.
ObjectDigests = dict[int, tuple[Any, int]]


def digest(value: Any, *, thorough: bool = False) -> int:
    """Return a 32-bit checksum of a value, which is the same for equal content in every process.

    It covers scalars and the bytes of dense tensors and arrays, inside mappings, lists, tuples, sets and
    dataclasses. A PIL image contributes only its size, and any other object only the name of its class.
    Checkpoints store such digests of an iterable dataset's next samples, so the algorithm must never change.

    With `thorough`, it also covers shapes and dtypes, sparse tensors, an image's pixels, a random generator's
    state and the state of any other object, and a plain dict's order does not count. That takes longer and
    decodes images. Compare a thorough digest only with another thorough one, and do not store it.
    """
    return digest_to_depth(value, MAX_DEPTH, {} if thorough else None)


def digest_to_depth(value: Any, depth: int, objects: ObjectDigests | None) -> int:
    """Return the digest of a value, ignoring whatever is nested more than `depth` levels deep.

    `objects` is None for a quick digest. For a thorough one (see `digest`), it caches the digests of the
    objects visited so far.
    """
    is_thorough = objects is not None
    if isinstance(value, SCALAR_TYPES):
        return digest_of_repr(value)
    if isinstance(value, Image.Image):  # Its pixels may not have been decoded yet.
        return digest_of_pixels(value) if is_thorough else digest(value.size)
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return digest_of_array(value, depth, objects) if is_thorough else zlib.crc32(array_bytes(value).data)
    if not depth:
        return 0
    is_unordered = isinstance(value, Set)
    if isinstance(value, Mapping):
        is_unordered = is_thorough and not isinstance(value, OrderedDict)
        value = list(value.items())
    elif is_dataclass(value) and not is_thorough:
        value = list(getattr(value, "__dict__", {}).items())
    if isinstance(value, (list, tuple, deque, Set)):
        digests = [digest_to_depth(item, depth - 1, objects) for item in value]
        return digest_of_repr(str(sorted(digests) if is_unordered else digests))
    if objects is None:
        return digest_of_repr(type(value).__name__)  # The object's own `repr` may hold an address.
    if id(value) not in objects:
        objects[id(value)] = value, 0  # If the object refers to itself, that reference gets the digest 0.
        state_digest = digest_to_depth(state_of(value), depth - 1, objects)
        objects[id(value)] = value, digest_of_repr((type(value).__name__, state_digest))
    return objects[id(value)][1]


def digest_of_repr(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def digest_of_pixels(image: Image.Image) -> int:
    """Return the digest of a PIL image's mode, size, palette and pixels. This decodes the image."""
    return zlib.crc32(image.tobytes(), digest_of_repr((image.mode, image.size, image.getpalette())))


def digest_of_array(array: torch.Tensor | np.ndarray, depth: int, objects: ObjectDigests | None) -> int:
    """Return the thorough digest of a tensor or an array, which covers its dtype, shape and values.

    `depth` and `objects` are needed only for a NumPy array of Python objects. See `digest_to_depth`.
    """
    if isinstance(array, np.ndarray) and array.dtype.hasobject:
        return digest_to_depth(array.tolist(), max(depth - 1, 0), objects)
    if isinstance(array, np.ndarray) or is_dense(array):
        return zlib.crc32(array_bytes(array).data, digest_of_repr((array.dtype, tuple(array.shape))))
    if array.is_meta or torch.nn.parameter.is_lazy(array):  # It has no values.
        return digest_of_repr(array.dtype)
    shapes = [tuple(part.shape) for part in (array.unbind() if array.is_nested else [array])]
    return zlib.crc32(raw_bytes(array).cpu().numpy().data, digest_of_repr((array.dtype, shapes)))


def state_of(value: Any) -> Any:
    """Return the state from which a thorough digest is computed, for an object that is not a container.

    The state is what pickling would save. That includes the state of objects implemented in C, such as dates,
    and omits the caches and handles that a class excludes. Nothing is pickled or unpickled.
    """
    if isinstance(value, (*GENERATOR_TYPES, itertools.count)):
        return generator_state(value)
    if isinstance(value, (type, FunctionType, BuiltinFunctionType, ModuleType)):
        return value.__name__
    try:
        reduction = value.__reduce_ex__(2)
    except Exception:  # An unpicklable object, such as a lock or an open file, may raise any error.
        return stored_attributes(value)
    # The reduction is either the name of a global object, or `(constructor, arguments, state, ...)`.
    return reduction if isinstance(reduction, str) else reduction[1:3]


def array_bytes(array: torch.Tensor | np.ndarray) -> np.ndarray:
    """Return the values of a tensor or an array as a flat array of bytes, which is a view where possible.

    A tensor that is not dense gives no bytes. An array of objects gives the bytes of their digests.
    """
    if isinstance(array, torch.Tensor):
        if not is_dense(array):
            return np.zeros(0, np.uint8)
        row = array.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        # A one-element tensor is contiguous whatever its stride, but `view` requires a stride of 1.
        if row.stride() != (1,):
            row = row.clone(memory_format=torch.contiguous_format)
        return np.from_dlpack(row.view(torch.uint8))  # `numpy()` would forbid resizing the tensor for good.
    array = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.hasobject:
        array = np.array([digest(item) for item in array.tolist()], np.uint32)
    return array.view(np.uint8)
