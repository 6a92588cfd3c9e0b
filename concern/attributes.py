"""Walking recursively through an object's attributes and the items of its containers.

    for path, value in walk_objects([("dataset", dataset)]):
        print(path)  # dataset, dataset.transforms, dataset.transforms[0], ...

Nothing is copied and no property is run. `concern.nested` is for the containers of a batch.
"""

import dis
import functools
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

# A value of these types cannot change and holds no other object.
SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), range, PurePath, np.generic)
FEW_ITEMS = 64  # A longer list or dict is assumed to hold samples, not transforms or settings.

PathAndValue = tuple[str, Any]


def held_objects(path: str, parent: Any) -> Iterator[PathAndValue]:
    """Yield the path and value of each attribute of `parent`, and of each item if it is a short container.

    `path` is the path of `parent`, which each result extends, as in `dataset.transforms` or `transforms[0]`.
    Classes, Python modules and loggers are left out, since the whole program shares them.
    """
    steps: list[PathAndValue] = []
    if isinstance(parent, dict) and len(parent) <= FEW_ITEMS:
        steps += [(f"[{key!r}]", item) for key, item in list(dict.items(parent))]
    elif isinstance(parent, list | tuple | deque) and len(parent) <= FEW_ITEMS:
        steps += [(f"[{index}]", item) for index, item in enumerate(list(parent))]
    steps += [(f".{name}", item) for name, item in list(stored_attributes(parent).items())]
    for step, value in steps:
        if not isinstance(value, (type, ModuleType, logging.Logger)):
            yield path + step, value


def walk_objects(
    roots: Iterable[PathAndValue],
    held_by: Callable[[str, Any], Iterable[PathAndValue]] = held_objects,
    *,
    max_depth: int = 8,
    max_objects: int = sys.maxsize,
    restart_depth_at: type | tuple[type, ...] = (),
    visited: set[int] | None = None,
) -> Iterator[PathAndValue]:
    """Yield the path and value of each root and of each object reachable from the roots, breadth first.

    An object is yielded once, under its shortest path. Numbers, strings and other scalars are not yielded.

    Args:
        roots: The `(name, object)` pairs to start from. The paths below an object begin with its name.
        held_by: Given an object's path and the object, returns the paths and values directly inside it.
        max_depth: How many levels below a root the walk goes.
        max_objects: How many objects the walk yields at most.
        restart_depth_at: The depth is reset to 1 at each instance of these types. With nn.Module, for
            example, `max_depth` does not cut off a deeply nested model.
        visited: The ids of objects to skip. The walk adds the id of each object that it reaches, so a later
            walk with the same set skips those objects too.
    """
    queue = deque((path, root, 0) for path, root in roots)
    visited = set() if visited is None else visited
    visited.update(id(root) for _, root, _ in queue)
    while queue:
        path, parent, depth = queue.popleft()
        yield path, parent
        if depth == max_depth:
            continue
        for inner_path, value in held_by(path, parent):
            if isinstance(value, SCALAR_TYPES) or id(value) in visited or len(visited) >= max_objects:
                continue
            visited.add(id(value))
            queue.append((inner_path, value, 1 if isinstance(value, restart_depth_at) else depth + 1))


def stored_attributes(value: Any) -> dict[str, Any]:
    """Return what an object stores by name, without running any property of its class.

    That includes its `__dict__` and `__slots__`, a closure's variables, a bound method's `__self__`, and a
    `partial`'s function and arguments. The result may be the object's own `__dict__`, so do not change it.
    """
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    in_dict = getattr(value, "__dict__", {}) if has_instance_dict(value) else {}
    outside_dict = {}
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                outside_dict[name] = cell.cell_contents
    for name, slot in slots_of(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):  # The slot has no value yet.
            outside_dict[name] = slot.__get__(value)
    return {**in_dict, **outside_dict} if outside_dict else in_dict


def has_instance_dict(value: Any) -> bool:
    """Return whether the object has a `__dict__`, without running a `__getattr__` of its class."""
    return type(value).__dictoffset__ != 0


@functools.lru_cache(256)
def slots_of(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    """Return the name and descriptor of each `__slots__` attribute of the class and of its bases."""
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [(name, member) for name, member in members if isinstance(member, MemberDescriptorType)]


def is_dunder(name: str) -> bool:
    """Return whether the name is one of those that Python reserves for itself, such as `__doc__`."""
    return name.startswith("__") and name.endswith("__")


def global_names(function: FunctionType) -> list[str]:
    """Return the names of the global variables that a function, or a function nested in it, uses."""
    return [name for name in non_local_names(function.__code__) if name in function.__globals__]


@functools.lru_cache(4096)
def non_local_names(code: CodeType) -> list[str]:
    """Return the global and built-in names that the bytecode of `code`, or of code nested in it, uses."""
    operations = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
    instructions = (instruction for part in nested_code(code) for instruction in dis.get_instructions(part))
    return list(dict.fromkeys(step.argval for step in instructions if step.opname in operations))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` itself, and the code object of each function, lambda and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
