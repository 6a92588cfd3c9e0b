"""Fast readers for the Python values inside an object.

A CUDA graph is valid only while those values stay the same, so HostSnapshot reads them before every replay.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from concern.attributes import (
    SCALAR_TYPES,
    global_names,
    has_instance_dict,
    is_dunder,
    slots_of,
    stored_attributes,
)
from concern.code_origin import is_user_class, is_user_file
from concern.snapshots import is_constant

# An `nn.Module` keeps its children, parameters and buffers in these dicts. Only paths in messages use this.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


class ValueReader(NamedTuple):
    """Reads a group of Python values, such as an object's attributes, so that changes can be detected.

    Args:
        path: How messages refer to the object, such as "model.head".
        suffixes: For each value, the text to append to `path`, such as ".scale" or "[0]".
        read: Returns the current values.
        can_change: False if the values cannot be replaced, and so need no comparing.
    """

    path: str
    suffixes: list[str]
    read: Callable[[], Iterable[Any]]
    can_change: bool = True


def readers_of(path: str, value: Any) -> Iterator[ValueReader]:
    """Yield readers for the values directly inside a container, function, class or other object.

    They are used to detect Python values that have changed since a CUDA graph was captured. `path` is how
    messages refer to the object, such as "model.head".
    """
    if isinstance(value, dict):
        yield dict_reader(path, value)
    elif isinstance(value, list | tuple | set | deque):
        yield ValueReader(path, [f"[{index}]" for index in range(len(value))], value.__iter__)
    elif isinstance(value, FunctionType):
        yield from function_readers(value)
    elif isinstance(value, MethodType):
        yield constant_reader(type(value.__self__).__name__, [value.__self__, value.__func__])
    elif isinstance(value, property):
        yield constant_reader(path, [value.fget])
    elif isinstance(value, staticmethod | classmethod):
        yield constant_reader(path, [value.__func__])
    elif isinstance(value, type):
        yield from class_readers(value)
    elif isinstance(value, partial) or slots_of(type(value)):  # type: ignore[arg-type]
        suffixes = [f".{name}" for name in stored_attributes(value)]
        yield ValueReader(path, suffixes, lambda: stored_attributes(value).values())
    elif has_instance_dict(value):
        yield ValueReader(path, [f".{name}" for name in vars(value)], vars(value).values)


def dict_reader(path: str, items: dict[Any, Any]) -> ValueReader:
    """Return a reader for a dict's values.

    If the dict is one of nn.Module's own, the names in messages are shortened: `model.head`, not
    `model._modules['head']`.
    """
    labels = [key if isinstance(key, SCALAR_TYPES) else index for index, key in enumerate(dict.keys(items))]
    read = partial(dict.values, items)
    owner_path, _, attribute = path.rpartition(".")
    if attribute in MODULE_REGISTRIES:
        return ValueReader(owner_path, [f".{label!s}" for label in labels], read)
    return ValueReader(path, [f"[{label!r:.40}]" for label in labels], read)


def function_readers(function: FunctionType) -> Iterator[ValueReader]:
    """Yield readers for a function's closure variables, and for its globals if it is the user's code.

    A library function's globals are skipped. They refer to the whole library, which is too much to compare at
    each step.
    """
    if is_user_file(function.__code__.co_filename):
        yield variables_reader(function.__module__, function.__globals__, global_names(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if has_value(cell):
            yield ValueReader(name, [""], partial(map, operator.attrgetter("cell_contents"), [cell]))


def has_value(cell: CellType) -> bool:
    """Return whether a variable of a closure has been assigned."""
    return cell != CellType()  # An empty cell equals only another empty one, whatever a full one holds.


def class_readers(cls: type) -> Iterator[ValueReader]:
    """Yield readers for a class's variables and methods, and for its base classes.

    For a library's class, only constants are read. Its methods refer to the whole library, which is too much
    to compare at each step.
    """
    members = vars(cls)
    names = [name for name in members if name == "__call__" or not is_dunder(name)]
    if not is_user_class(cls):
        names = [name for name in names if is_constant(members[name])]
    if names:
        yield variables_reader(cls.__name__, members, names)
    yield constant_reader(cls.__name__, list(cls.__bases__))


def variables_reader(path: str, namespace: Mapping[str, Any], names: list[str]) -> ValueReader:
    """Return a reader for the named variables in the namespace of a Python module or a class."""
    return ValueReader(path, [f".{name}" for name in names], partial(map, namespace.get, names))


def constant_reader(path: str, values: list[Any]) -> ValueReader:
    """Return a reader for values that cannot be replaced, such as the `self` of a bound method.

    The values themselves are never compared. The reader only lets a traversal reach the objects inside them.
    """
    return ValueReader(path, [""] * len(values), values.__iter__, can_change=False)
