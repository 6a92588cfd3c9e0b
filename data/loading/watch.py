"""Noticing that a dataset has changed."""

import ctypes
import inspect
import itertools
import logging
import operator
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from data.loading.contents import FEW_ITEMS, attributes, contents, is_hugging_face_stream, outermost_with
from data.loading.digests import PLAIN, digest, is_dense, raw_bytes

# Costs are in bytes of an array that take as long to compare.
ITEM_COST = 100
PROBE_COST = 20 * ITEM_COST
QUICK_COST = 1 << 19  # for all that is compared before each batch
SMALL_STATE = 1 << 16  # one that is compared before each batch, whatever else there is
LARGEST_COST = 1 << 26  # for all that is compared at all
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# labrig reseeds these for each batch, so a dataset may hold and use them.
GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
MISSING = object()

# "global" is a class's attribute or a module's variable, which only a fork copies.
Kind = Literal["attributes", "global", "items", "values", "generator", "state"]


class Change(NamedTuple):
    path: str
    kind: Kind
    owner: Any
    is_progress: bool  # whether a counter, a generator or a state moved on, which a cache does not


@dataclass
class Probe:
    """One part of a dataset, and how it looked."""

    path: str
    kind: Kind
    owner: Any
    look: Callable[[], Any]
    cost: int = 0
    seen: Any = None

    def changes(self) -> list[Change]:
        now, seen = self.look(), self.seen
        if self.kind in ("attributes", "global"):
            return [] if same_items([*now.values()], [*seen.values()]) else self.changed_attributes(now)
        if same_items(now, seen) if self.kind == "items" else now == seen:
            return []
        return [Change(self.path, self.kind, self.owner, self.kind in ("generator", "state"))]

    def changed_attributes(self, now: dict[str, Any]) -> list[Change]:
        # An attribute may start as a default in the class.
        before = {name: self.seen.get(name, getattr(type(self.owner), name, MISSING)) for name in now}
        names = [name for name in self.seen | now if not same(now.get(name, MISSING), before.get(name))]
        numbers = [name for name in names if is_number(now.get(name)) and is_number(before.get(name))]
        # A number that changes along with an object beside it is the key of a cache, such as a shard's.
        counters = numbers if self.kind == "attributes" and len(numbers) == len(names) else []
        return [Change(f"{self.path}.{name}", self.kind, self.owner, name in counters) for name in names]


class Watch:
    """Remembers how a dataset, its collate function and what they hold looked when the watch was made.

    Args:
        thorough: Also remember the arrays and lists that are too large to compare before each batch.
    """

    def __init__(self, dataset: Any = None, collate: Any = None, thorough: bool = False) -> None:
        self.quick: list[Probe] = []
        self.slow: list[Probe] = []
        spent = 0
        for probe in sorted(probes_of(dataset, collate), key=lambda one: one.cost):
            spent += probe.cost + PROBE_COST
            is_quick = spent <= QUICK_COST or not probe.cost
            if is_quick or (thorough and spent <= LARGEST_COST):
                probe.seen = probe.look()
                (self.quick if is_quick else self.slow).append(probe)

    def changes(self) -> list[Change]:
        return [change for probe in self.quick for change in probe.changes()]

    def changes_in_large_parts(self) -> list[Change]:
        return [change for probe in self.slow for change in probe.changes()]


def probes_of(root: Any, collate: Any) -> Iterator[Probe]:
    if is_hugging_face_stream(root):  # what it records of a pass has no effect on any other
        return
    for dataset in outermost_with("state_dict", root):
        path, cost = f"{type(dataset).__name__}.state_dict()", cost_to_digest(dataset.state_dict())
        yield Probe(path, "state", dataset, partial(state_digest, dataset), cost if cost > SMALL_STATE else 0)
    definitions: dict[Any, None] = {}
    for path, value in contents(root, collate):
        yield from probes_for(path, value)
        definitions.update(dict.fromkeys([value] if isinstance(value, FunctionType) else type(value).__mro__))
    for definition in definitions:
        yield from global_probes(definition)


def probes_for(path: str, value: Any) -> Iterator[Probe]:
    """For this object alone, without those that `contents` finds in it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if is_in_memory(value):
            look = copy_bytes if value.nbytes < QUICK_COST else digest  # a copy is faster, but takes memory
            yield Probe(path, "values", value, partial(look, value), cost_to_digest(value))
    elif isinstance(value, ctypes._SimpleCData | ctypes.Array | bytearray):  # as multiprocessing.Value's
        yield Probe(path, "values", value, partial(zlib.crc32, value), memoryview(value).nbytes)
    elif isinstance(value, (*GENERATORS, itertools.count)):
        if value not in GLOBAL_GENERATORS and not isinstance(value, random.SystemRandom):
            yield Probe(path, "generator", value, partial(generator_state, value))
    elif isinstance(value, dict | list | set | deque):
        yield Probe(path, "items", value, partial(items_of, value), len(value) * ITEM_COST)
        if len(value) > FEW_ITEMS and not is_constant(first_item(value)):
            yield Probe(path, "values", value, partial(digest, value), max(cost_to_digest(value), QUICK_COST))
    elif (type(value).__dictoffset__ or attributes(value)) and not is_hugging_face_stream(value):
        cost = ITEM_COST if "[" in path and not callable(value) else 0  # perhaps one label of many
        yield Probe(path, "attributes", value, partial(copy_attributes, value), cost)


def global_probes(definition: Any) -> Iterator[Probe]:
    """For a class's own settings, and for those of a module that the class or function loads samples by."""
    members = vars(definition) if isinstance(definition, type) else {"__call__": definition}
    if names := [name for name, one in members.items() if isinstance(one, PLAIN) and name[0] != "_"]:
        yield Probe(definition.__name__, "global", None, partial(settings_in, members, names))
    for function in filter(inspect.isfunction, map(members.get, ("__getitem__", "__call__"))):
        variables = function.__globals__
        used = [name for name in function.__code__.co_names if name in variables]
        if names := [name for name in used if is_setting(variables[name])]:
            yield Probe(function.__module__, "global", None, partial(settings_in, variables, names))
        for name in names:
            if isinstance(variables[name], GENERATORS):
                yield from probes_for(name, variables[name])


def is_setting(value: Any) -> bool:
    return not (callable(value) or isinstance(value, ModuleType | logging.Logger))


def settings_in(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The variables, and the fields of any that is a small dict or object."""
    found = {name: namespace.get(name) for name in names}
    for name, value in list(found.items()):
        if len(fields := value if isinstance(value, dict) else attributes(value)) <= FEW_ITEMS:
            found |= {f"{name}.{key}": field for key, field in fields.items()}
    return found


def cost_to_digest(value: Any, depth: int = 4) -> int:
    """An estimate, which takes the first item of a long list for all."""
    if isinstance(value, np.ndarray):
        return value.size * PROBE_COST if value.dtype.hasobject else value.nbytes
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if not (depth and isinstance(value, dict | list | tuple | set | deque)):
        return PROBE_COST + (len(value) if isinstance(value, str | bytes) else 0)
    if len(value) > FEW_ITEMS:
        return len(value) * cost_to_digest(first_item(value), depth - 1)
    return sum(
        cost_to_digest(one, depth - 1) for one in (value.values() if isinstance(value, dict) else value)
    )


def first_item(container: Any) -> Any:
    return next(iter(container.values() if isinstance(container, dict) else container))


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, PLAIN)


def copy_bytes(array: Any) -> bytes:
    return raw_bytes(array).tobytes()


def is_in_memory(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return array.is_cpu and is_dense(array)
    return not isinstance(array, np.memmap)


def state_digest(dataset: Any) -> int:
    return digest(dataset.state_dict())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return digest(generator.bit_generator.state)
    return repr(generator) if isinstance(generator, itertools.count) else digest(generator.get_state())


def items_of(container: Any) -> list[Any]:
    return [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else [*container]


def copy_attributes(value: Any) -> dict[str, Any]:
    return dict(attributes(value))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def same(one: Any, other: Any) -> bool:
    """A hook may set a value again at each step, which is no change."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return same_items(one, other)
    return isinstance(one, PLAIN) and bool(one == other)


def same_items(ones: Any, others: Any) -> bool:
    return len(ones) == len(others) and (all(map(operator.is_, ones, others)) or all(map(same, ones, others)))
