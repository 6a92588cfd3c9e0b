"""Converting values to and from the types that `torch.load(weights_only=True)` accepts.

A value of any other type is stored as the tuple `(TAG, kind, *parts)`, which can be a dict's key too.
"""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np
import torch

from concern.config.modules import ALIAS_PREFIX, import_root, loaded_files
from concern.config.saved_code import SAVED_PREFIX, SavedCode, installed_copies, is_saved_module
from concern.errors import InputError

TAG = "labrig.type"
ARRAY = "numpy.ndarray"  # A numeric array is stored as the dict `{ARRAY: tensor}`.
PLAIN_TYPES = {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size}
# A defaultdict can be stored if one of these makes its default values.
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, deque, Counter)}

preferred_code: ContextVar[SavedCode | None] = ContextVar("preferred_code", default=None)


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
        return "class", kind.__module__, kind.__qualname__, content, ordinary_name(kind.__module__)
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


def ordinary_name(module: str) -> str:
    """Return the name that an `import` statement would give an imported module.

    That differs from `module` for a run's saved code, and for a user's file whose name was taken.
    """
    if module.startswith(SAVED_PREFIX):
        return module.partition(".")[2]
    if module.startswith(ALIAS_PREFIX):
        return ".".join(import_root(Path(sys.modules[module].__file__ or ""))[1])
    return module


def modules_standing_for(module: str, import_name: str) -> Iterator[str]:
    """Yield the names that a stored class's module may have in this process, the likeliest first.

    One command may run the project's files where another ran a saved copy. `module` is the name that the
    module had, and `import_name` is its `ordinary_name`.
    """
    if saved_code := preferred_code.get():
        yield f"{saved_code.package}.{import_name}"
    if not is_saved_module(module):
        yield module
    for file, users_module in reversed(loaded_files.items()):
        if ".".join(import_root(file)[1]) == import_name:
            yield users_module.__name__
    yield module
    yield import_name
    for package in reversed(installed_copies):
        yield f"{package}.{import_name}"


def rebuild_instance(module: str, name: str, content: Any, import_name: str | None = None) -> Any:
    """Rebuild a stored enum member or named tuple from its class's module and name, and its content."""
    for candidate in modules_standing_for(module, import_name or module):
        kind = find_imported_class(candidate, name)
        if is_enum_or_named_tuple(kind):
            return kind(content) if issubclass(kind, Enum) else kind._make(content)
    raise InputError(f"the checkpoint holds a {name}, but `{module}` no longer defines it; put it back")


@contextmanager
def preferring_classes_of(saved_code: SavedCode | None) -> Iterator[None]:
    """Take stored enums and named tuples from a run's saved code in the block, and not from today's files.

    Both may be imported, and a member of one version's enum does not equal that of the other.
    """
    token = preferred_code.set(saved_code)
    try:
        yield
    finally:
        preferred_code.reset(token)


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
