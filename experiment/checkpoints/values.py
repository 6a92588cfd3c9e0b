"""Values in a checkpoint: each is stored in types that load without unpickling, and comes back as it was.

A value of another type than those becomes the tuple `(TAG, kind, *parts)`, which can be a dict's key too.
"""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np
import torch

from concern.errors import InputError

TAG = "labrig.type"
ARRAY = "numpy.ndarray"  # the only key of a dict that stands for an array
PLAIN = {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size}
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, deque, Counter)}


def storable(value: Any, where: str) -> Any:
    """`value` in the types that torch.load(weights_only=True) accepts. `where` names it in an error."""
    kind = type(value)
    if kind in PLAIN or isinstance(value, torch.Tensor):
        return value
    if kind in (dict, OrderedDict):
        stored: Any = kind((storable(key, where), storable(value[key], f"{where}[{key!r}]")) for key in value)
        if hasattr(value, "_metadata"):  # a module's state dict has the versions of its layers there
            stored._metadata = value._metadata
        return stored
    if kind in (list, tuple, set):
        return kind(storable(item, f"{where}[{index}]") for index, item in enumerate(value))
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if parts := take_apart(value):
        return (TAG, *(storable(part, where) for part in parts))
    raise InputError(
        f"{where} is of type {kind.__name__}, which a checkpoint cannot give back as it is; "
        "use tensors, arrays, numbers and text, in plain lists and dicts"
    )


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """A key of BUILDERS and the arguments that make the value again, or None if there is no way."""
    kind = type(value)
    if kind is deque:
        return "deque", tuple(value), value.maxlen
    if kind is Counter:
        return "Counter", dict(value)
    if kind is defaultdict and value.default_factory in (None, *FACTORIES.values()):
        return "defaultdict", getattr(value.default_factory, "__name__", None), dict(value)
    if kind is frozenset:
        return "frozenset", tuple(value)
    if kind in (bytes, bytearray):
        return kind.__name__, value.hex()
    if kind is range:
        return "range", value.start, value.stop, value.step
    if isinstance(value, PurePath):
        return "Path" if isinstance(value, Path) else "PurePath", value.as_posix()
    if isinstance(value, np.generic) and value.dtype.kind in "biufcUSmM":
        return "numpy.generic", value.dtype.str, value.tobytes()
    if kind is np.ndarray and value.dtype.kind in "USmM":
        return "numpy.ndarray", value.dtype.str, value.tobytes(), value.shape
    if is_rebuildable(kind) and find_class(kind.__module__, kind.__qualname__) is kind:
        return (
            "class",
            kind.__module__,
            kind.__qualname__,
            value.value if isinstance(value, Enum) else (*value,),
        )
    return None


def is_rebuildable(kind: Any) -> bool:
    """Only an enum's member or a named tuple is made from a class that a checkpoint names."""
    if not isinstance(kind, type):
        return False
    return issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def find_class(module: str, name: str) -> Any:
    """Among the modules that are imported already: a checkpoint must not cause an import."""
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def rebuild(module: str, name: str, content: Any) -> Any:
    kind = find_class(module, name)
    if not is_rebuildable(kind):
        raise InputError(f"the checkpoint holds a {name}, but `{module}` no longer defines it; put it back")
    return kind(content) if issubclass(kind, Enum) else kind._make(content)


BUILDERS: dict[str, Callable[..., Any]] = {
    "deque": deque,
    "Counter": Counter,
    "defaultdict": lambda factory, items: defaultdict(FACTORIES.get(factory), items),
    "frozenset": frozenset,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "range": range,
    "Path": Path,
    "PurePath": PurePosixPath,
    "numpy.generic": lambda dtype, data: np.ndarray((), dtype, data)[()],
    "numpy.ndarray": lambda dtype, data, shape: np.ndarray(shape, dtype, data).copy(),
    "class": rebuild,
}


def as_given(stored: Any) -> Any:
    """Undoes `storable`."""
    if isinstance(stored, dict):
        if stored.keys() == {ARRAY}:
            return stored[ARRAY].numpy()
        value = copy.copy(stored)  # with any `_metadata`
        value.clear()
        value.update({as_given(key): as_given(item) for key, item in stored.items()})
        return value
    if type(stored) is tuple and stored and isinstance(stored[0], str) and stored[0] == TAG:
        return BUILDERS[stored[1]](*map(as_given, stored[2:]))
    return type(stored)(map(as_given, stored)) if type(stored) in (list, tuple, set) else stored
