"""Converting values to and from the types that `torch.load(weights_only=True)` accepts.

A value of any other type is stored as the tuple `(TAG, kind, *parts)`, which can be a dict's key too.
"""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np
import torch

from concern.errors import InputError

TAG = "labrig.type"
ARRAY = "numpy.ndarray"  # A numeric array is stored as the dict `{ARRAY: tensor}`.
PLAIN_TYPES = {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size}
# A defaultdict can be stored if one of these makes its default values.
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, deque, Counter)}


def to_storable(value: Any, where: str) -> Any:
    """Return `value` in the types that torch.load(weights_only=True) accepts. `from_storable` undoes this.

    Raise InputError if a part of the value could not be restored. `where` names the value in that error, as
    in "the optimizers' state".
    """
    kind = type(value)
    if kind in PLAIN_TYPES or isinstance(value, torch.Tensor):
        return value
    if kind in (dict, OrderedDict):
        stored_dict: Any = kind(
            (to_storable(key, where), to_storable(item, f"{where}[{key!r}]")) for key, item in value.items()
        )
        if hasattr(value, "_metadata"):  # A module's state dict has the versions of its layers there.
            stored_dict._metadata = value._metadata
        return stored_dict
    if kind in (list, tuple, set):
        return kind(to_storable(item, f"{where}[{index}]") for index, item in enumerate(value))
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if parts := take_apart(value):
        return (TAG, *(to_storable(part, where) for part in parts))
    raise InputError(
        f"{where} is of type {kind.__name__}, which a checkpoint cannot give back as it is; "
        "use tensors, arrays, numbers and text, in plain lists and dicts"
    )


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """Return a key of BUILDERS and the arguments that rebuild `value`, or None for an unsupported type.

    For example, `range(5)` gives `("range", 0, 5, 1)`.
    """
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
    if is_enum_or_named_tuple(kind) and find_imported_class(kind.__module__, kind.__qualname__) is kind:
        content = value.value if isinstance(value, Enum) else tuple(value)
        return "class", kind.__module__, kind.__qualname__, content
    return None


def is_enum_or_named_tuple(kind: Any) -> bool:
    """Return whether `kind` is an enum or a named tuple, the only classes that a checkpoint may name."""
    if not isinstance(kind, type):
        return False
    return issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def find_imported_class(module: str, qualified_name: str) -> Any:
    """Return the class of this name in a module that is imported already, or None.

    The module is not imported here, since opening a checkpoint must not run any code.
    """
    owner: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        owner = getattr(owner, name, None)
    return owner


def rebuild_instance(module: str, name: str, content: Any) -> Any:
    """Rebuild a stored enum member or named tuple from its class's module and name, and its content."""
    kind = find_imported_class(module, name)
    if not is_enum_or_named_tuple(kind):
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
    "class": rebuild_instance,
}


def from_storable(stored_value: Any) -> Any:
    """Return a value from a checkpoint in the types that it had before `to_storable` converted it."""
    kind = type(stored_value)
    if isinstance(stored_value, dict):
        if stored_value.keys() == {ARRAY}:
            return stored_value[ARRAY].numpy()
        value = copy.copy(stored_value)  # A copy keeps the `_metadata` of a module's state dict.
        value.clear()
        value.update({from_storable(key): from_storable(item) for key, item in stored_value.items()})
        return value
    if kind is tuple and stored_value and isinstance(stored_value[0], str) and stored_value[0] == TAG:
        return BUILDERS[stored_value[1]](*map(from_storable, stored_value[2:]))
    if kind in (list, tuple, set):
        return kind(map(from_storable, stored_value))
    return stored_value
