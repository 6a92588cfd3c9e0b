"""Reading Python values into nodes: a dict given instead of a file, and the values of overrides."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from concern.config.mistakes import Budget
from concern.config.nodes import Entry, ListNode, MappingNode, Node, Origin, PythonObject, Source, to_scalar


class PythonReader:
    """Turns plain values into the nodes that a file would give, and anything else into a PythonObject.

    Args:
        is_settings: Returns whether a class declares one of labrig's sections, such as `train`. Commands read
            a section's values without building it, so an instance is converted to a mapping of its fields.
    """

    def __init__(self, budget: Budget, is_settings: Callable[[type], bool] = lambda cls: False) -> None:
        """Prepare to convert Python values to config nodes, within the size limits of `budget`.

        `is_settings` returns whether a class declares one of labrig's sections, such as `train`.
        """
        self.budget = budget
        self.is_settings = is_settings

    def read(self, value: Any, origin: Origin, depth: int = 0, key: Any = None) -> Node:
        """Return `value` as a tree of nodes.

        Args:
            depth: How deeply the value is nested, to enforce the nesting limit.
            key: The value's key in its mapping. A list under `dataset` holds samples, so it is kept as one
                object.
        """
        self.budget.spend(origin, depth)
        if is_plain_scalar(value):
            return to_scalar(value.item() if hasattr(value, "item") else value, origin)
        if dataclasses.is_dataclass(value) and self.is_settings(type(value)):
            value = {"class": type(value), **non_default_fields(value)}
        if isinstance(value, Mapping):
            mapping = MappingNode(origin)
            for name, item in value.items():
                key_origin, item_origin = add_dict_line(name, item, origin)
                entry = Entry(to_scalar(name, key_origin), self.read(item, item_origin, depth + 1, name))
                mapping.entries[entry.key.text] = entry
            return mapping
        # labrig's key `dataset` takes a list of samples as it is.
        if isinstance(value, list | tuple) and key != "dataset":
            item_key = "dataset" if key == "datasets" else None
            items = []
            for index, item in enumerate(value):
                _, item_origin = add_dict_line(index, item, origin)
                items.append(self.read(item, item_origin, depth + 1, item_key))
            return ListNode(origin, items)
        return PythonObject(origin, dotted_name(value), quoted=True, literal=True, value=value)


def dict_source(name: str) -> Source:
    """Return the Source for a dict given instead of a file.

    A dict has no source text for an error message to quote. So `add_dict_line` adds a line for each key as
    the dict is read.
    """
    return Source(name, "{…}", is_dict=True)


def add_dict_line(key: Any, value: Any, parent: Origin) -> tuple[Origin, Origin]:
    """Add the line `key: value` to a dict's source, and return the origins of the key and of the value.

    Error messages quote this line, since a dict has no source text. If the source is an override, no line is
    added, and both origins are `parent`.
    """
    source = parent.source
    if not source.is_dict:
        return parent, parent
    source.lines.append(f"{key!r}: {short_repr(value)}")
    line = len(source.lines)
    return Origin(source, line), Origin(source, line, len(repr(key)) + 3)


def short_repr(value: Any) -> str:
    """Return a short, one-line representation of `value` for an error message."""
    if is_plain_scalar(value):
        return " ".join(repr(value).splitlines())
    if isinstance(value, Mapping):
        return "{…}"
    if isinstance(value, list | tuple):
        return reprlib.repr(value) if all(map(is_plain_scalar, value[:7])) else "[…]"
    return value.__name__ if is_class_or_function(value) else f"{type(value).__name__}(…)"


def is_plain_scalar(value: Any) -> bool:
    """Return whether `value` is None, a number, text, a path, or a 0-dimensional array or tensor."""
    if value is None or isinstance(value, int | float | str | PurePath):
        return True
    return getattr(value, "shape", None) == () and callable(getattr(value, "item", None))


def is_class_or_function(value: Any) -> bool:
    """Return whether `value` is a class, a function or a classmethod."""
    if inspect.ismethod(value):
        return inspect.isclass(value.__self__)
    return inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)


def dotted_name(value: Any) -> str:
    """Return `module.Name` for a class or function. For another object, return that of its class."""
    if inspect.ismethod(value) and inspect.isclass(value.__self__):
        return f"{dotted_name(value.__self__)}.{value.__name__}"
    definition = value if is_class_or_function(value) else type(value)
    return f"{definition.__module__}.{definition.__name__}"


def non_default_fields(settings: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance that differ from their defaults, by name."""
    values = {field: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {field.name: value for field, value in values.items() if not is_default(field, value)}


def is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    """Return whether `value` is the field's default, or a plain scalar that equals it."""
    return value is field.default or (is_plain_scalar(value) and value == field.default)
