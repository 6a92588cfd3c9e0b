"""Finding what a dataset is made of: the datasets that it wraps, its transforms and their settings."""

import functools
import io
import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from data.combined import DatasetView
from data.loading.digests import PLAIN

DEEPEST = 8
MOST_OBJECTS = 2000
FEW_ITEMS = 64  # a longer list or dict holds samples, not transforms or settings


def wrapped_by(dataset: Any) -> list[Any]:
    """The datasets directly inside one of labrig's or torch's wrappers."""
    if isinstance(dataset, DatasetView | ConcatDataset | ChainDataset):
        return list(dataset.datasets)
    return [dataset.dataset] if isinstance(dataset, Subset) else []


def with_wrapped(dataset: Any) -> list[Any]:
    return [dataset, *(one for inner in wrapped_by(dataset) for one in with_wrapped(inner))]


def outermost_with(method: str, dataset: Any) -> list[Any]:
    """The dataset if it has this method, or else those that it wraps and that have it, each once."""
    if callable(getattr(dataset, method, None)):
        return [dataset]
    found = {id(one): one for inner in wrapped_by(dataset) for one in outermost_with(method, inner)}
    return list(found.values())


def is_hugging_face_stream(value: Any) -> bool:
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return isinstance(kind, type) and isinstance(value, kind)


def contents(*roots: Any) -> Iterator[tuple[str, Any]]:
    """The roots and the objects that they hold, the nearest first, each with a path such as `Crops.flip`."""
    queue, seen = deque((type(root).__name__, root, 0) for root in roots), set(map(id, roots))
    while queue:
        path, value, depth = queue.popleft()
        yield path, value
        if depth == DEEPEST or is_hugging_face_stream(value):  # its parts look like streams, but are private
            continue
        for step, inner in held_by(value):
            is_foreign = isinstance(inner, type | ModuleType | logging.Logger)
            if not (is_foreign or isinstance(inner, PLAIN) or id(inner) in seen) and len(seen) < MOST_OBJECTS:
                seen.add(id(inner))
                queue.append((path + step, inner, depth + 1))


def held_by(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and len(value) <= FEW_ITEMS:
        yield from ((f"[{key!r}]", item) for key, item in list(dict.items(value)))
    elif isinstance(value, list | tuple | deque) and len(value) <= FEW_ITEMS:
        yield from ((f"[{place}]", item) for place, item in enumerate(list(value)))
    yield from ((f".{name}", item) for name, item in list(attributes(value).items()))


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores, read without running any property of its class."""
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    stored = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    hidden = {}
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                hidden[name] = cell.cell_contents
    for name, slot in slots_of(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            hidden[name] = slot.__get__(value)
    return {**stored, **hidden} if hidden else stored


@functools.lru_cache(256)
def slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [(name, member) for name, member in members if isinstance(member, MemberDescriptorType)]


def iterators_in(dataset: Any) -> dict[int, str]:
    """The paths of the generators, files open for reading and other iterators in a dataset, by their ids."""
    return {id(one): path for path, one in contents(dataset) if is_source(one)}


def is_source(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return isinstance(value, Iterator)
