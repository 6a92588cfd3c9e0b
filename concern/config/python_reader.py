"""From Python values to nodes: a dict that stands for a file, and the values of overrides."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from concern.config.mistakes import Budget
from concern.config.nodes import Entry, Items, Node, Origin, PythonObject, Source, Table, scalar_of


class PythonReader:
    """Plain values become the nodes that a file would give, and anything else a PythonObject.

    Args:
        is_settings: Whether a class is one of labrig's sections. Commands read those without building
            them, so an instance is taken apart into its arguments.
    """

    def __init__(self, budget: Budget, is_settings: Callable[[type], bool] = lambda cls: False) -> None:
        self.budget = budget
        self.is_settings = is_settings

    def read(self, value: Any, origin: Origin, depth: int = 0, key: Any = None) -> Node:
        self.budget.spend(origin, depth)
        if is_plain_scalar(value):
            return scalar_of(value.item() if hasattr(value, "item") else value, origin)
        if dataclasses.is_dataclass(value) and self.is_settings(type(value)):
            value = {"class": type(value), **changed_fields(value)}
        if isinstance(value, Mapping):
            table = Table(origin)
            for name, item in value.items():
                key_origin, item_origin = origins_of(name, item, origin)
                entry = Entry(scalar_of(name, key_origin), self.read(item, item_origin, depth + 1, name))
                table.entries[entry.key.text] = entry
            return table
        if isinstance(value, list | tuple) and key != "dataset":  # a list of samples is not taken apart
            item_key = "dataset" if key == "datasets" else None
            items = [
                self.read(item, origins_of(index, item, origin)[1], depth + 1, item_key)
                for index, item in enumerate(value)
            ]
            return Items(origin, items)
        return PythonObject(origin, dotted_name(value), quoted=True, literal=True, value=value)


def dict_source(name: str) -> Source:
    """A dict has no text. It gets a line for each key as it is read, which a mistake can then show."""
    return Source(name, "{…}", is_dict=True)


def origins_of(key: Any, value: Any, parent: Origin) -> tuple[Origin, Origin]:
    """Of a key and of its value. In an override, all share one."""
    source = parent.source
    if not source.is_dict:
        return parent, parent
    source.lines.append(f"{key!r}: {in_brief(value)}")
    return Origin(source, len(source.lines)), Origin(source, len(source.lines), len(repr(key)) + 3)


def in_brief(value: Any) -> str:
    if is_plain_scalar(value):
        return " ".join(repr(value).splitlines())
    if isinstance(value, Mapping):
        return "{…}"
    if isinstance(value, list | tuple):
        return reprlib.repr(value) if all(map(is_plain_scalar, value[:7])) else "[…]"
    return value.__name__ if is_class_or_function(value) else f"{type(value).__name__}(…)"


def is_plain_scalar(value: Any) -> bool:
    """NumPy's and torch's single numbers count too."""
    return (
        value is None
        or isinstance(value, int | float | str | PurePath)
        or getattr(value, "shape", None) == ()
    )


def is_class_or_function(value: Any) -> bool:
    """A classmethod counts as a function."""
    if inspect.ismethod(value):
        return inspect.isclass(value.__self__)
    return inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)


def dotted_name(value: Any) -> str:
    """Of a class or function, or else of the object's class."""
    if inspect.ismethod(value) and inspect.isclass(value.__self__):
        return f"{dotted_name(value.__self__)}.{value.__name__}"
    named = value if is_class_or_function(value) else type(value)
    return f"{named.__module__}.{named.__name__}"


def changed_fields(settings: Any) -> dict[str, Any]:
    values = {field: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {field.name: value for field, value in values.items() if not is_default(field, value)}


def is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    return value is field.default or (is_plain_scalar(value) and value == field.default)
