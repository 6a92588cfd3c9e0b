"""Reading the Python values that one object holds, in the form that is quickest to read again and again."""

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

# An `nn.Module` keeps its children, parameters and buffers in these dicts. That only words a path.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


class HostPart(NamedTuple):
    """A group of Python values, such as an object's attributes, with the function that reads them."""

    path: str
    suffixes: list[str]  # Each of the values that `read` gave at first has the path `path + suffix`.
    read: Callable[[], Iterable[Any]]
    can_change: bool = True


def parts_of(path: str, value: Any) -> Iterator[HostPart]:
    """Yield the parts that read the values directly inside a container, function, class or other object."""
    if isinstance(value, dict):
        yield dict_part(path, value)
    elif isinstance(value, list | tuple | set | deque):
        yield HostPart(path, [f"[{index}]" for index in range(len(value))], value.__iter__)
    elif isinstance(value, FunctionType):
        yield from function_parts(value)
    elif isinstance(value, MethodType):
        yield fixed_part(type(value.__self__).__name__, [value.__self__, value.__func__])
    elif isinstance(value, property):
        yield fixed_part(path, [value.fget])
    elif isinstance(value, staticmethod | classmethod):
        yield fixed_part(path, [value.__func__])
    elif isinstance(value, type):
        yield from class_parts(value)
    elif isinstance(value, partial) or slots_of(type(value)):  # type: ignore[arg-type]
        suffixes = [f".{name}" for name in stored_attributes(value)]
        yield HostPart(path, suffixes, lambda: stored_attributes(value).values())
    elif has_instance_dict(value):
        yield HostPart(path, [f".{name}" for name in vars(value)], vars(value).values)


def dict_part(path: str, items: dict[Any, Any]) -> HostPart:
    """Return the part for a dict's values. A module's children and parameters are named as its attributes."""
    labels = [key if isinstance(key, SCALAR_TYPES) else index for index, key in enumerate(dict.keys(items))]
    read = partial(dict.values, items)
    owner_path, _, attribute = path.rpartition(".")
    if attribute in MODULE_REGISTRIES:
        return HostPart(owner_path, [f".{label!s}" for label in labels], read)
    return HostPart(path, [f"[{label!r:.40}]" for label in labels], read)


def function_parts(function: FunctionType) -> Iterator[HostPart]:
    """Yield the parts for the variables of a function's closure, and for its globals if it is the user's.

    A library's globals lead to all the rest of that library, which is too much to compare at each step.
    """
    if is_user_file(function.__code__.co_filename):
        yield variables_part(function.__module__, function.__globals__, global_names(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if has_value(cell):
            yield HostPart(name, [""], partial(map, operator.attrgetter("cell_contents"), [cell]))


def has_value(cell: CellType) -> bool:
    """Return whether a variable of a closure has been assigned."""
    return cell != CellType()  # An empty cell equals only another empty one, whatever a full one holds.


def class_parts(cls: type) -> Iterator[HostPart]:
    """Yield the parts for a class's bases, and for its variables and methods.

    Of a library's class only the constants count, since its methods lead to all the rest of that library.
    """
    members = vars(cls)
    names = [name for name in members if name == "__call__" or not is_dunder(name)]
    if not is_user_class(cls):
        names = [name for name in names if is_constant(members[name])]
    if names:
        yield variables_part(cls.__name__, members, names)
    yield fixed_part(cls.__name__, list(cls.__bases__))


def variables_part(path: str, namespace: Mapping[str, Any], names: list[str]) -> HostPart:
    """Return the part that reads the named variables of a module or a class."""
    return HostPart(path, [f".{name}" for name in names], partial(map, namespace.get, names))


def fixed_part(path: str, values: list[Any]) -> HostPart:
    """Return a part whose values cannot be replaced. It serves only to lead a walk on to those values."""
    return HostPart(path, [""] * len(values), values.__iter__, can_change=False)
