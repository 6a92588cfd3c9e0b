"""The tensors inside a batch or a prediction, by name."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from concern.tensors import map_tensors

Place = tuple[Any, ...]  # the keys and positions that lead to a value


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The named parts of a dict, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    parts = fields_of(value)
    if parts is None and isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    if parts is None:
        yield place, value
        return
    for key, part in parts.items():
        yield from leaves(part, (*place, key))


def tensors_in(value: Any) -> dict[Place, Tensor]:
    return {place: leaf for place, leaf in leaves(value) if isinstance(leaf, Tensor)}


def with_tensors(value: Any, replacements: Mapping[Place, Tensor]) -> Any:
    """A copy of the containers, with other tensors at some places."""
    places = iter(tensors_in(value))
    return map_tensors(value, lambda tensor: replacements.get(next(places), tensor))


def with_value(value: Any, place: Place, new: Any) -> Any:
    """A copy of the containers that lead to `place`, with `new` there."""
    if not place:
        return new
    key, parts = place[0], fields_of(value) or dict(enumerate(value))
    parts[key] = with_value(parts[key], place[1:], new)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(parts.values())
    changed = copy.copy(value)
    if isinstance(changed, MutableMapping):
        changed[key] = parts[key]
    else:
        object.__setattr__(changed, key, parts[key])
    return changed


def name_of(place: Place, unnamed: str) -> str:
    """`image`, `views.0` or, where no key leads, `output` and `output.1`."""
    keys = place if place and isinstance(place[0], str) else (unnamed, *place)
    return ".".join(map(str, keys))
