"""Describing the objects that a script gives to an experiment, to tell its runs apart.

config.yaml has little more than such an object's class. The models of a loop over seeds, or its datasets with
different strengths of noise, differ only in what is described here.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.attributes import held_objects, walk_objects
from concern.config.plan import Call, calls_in
from concern.digests import digest
from concern.nested import leaves

OBJECTS_KEY = "objects"  # This is the key in run.json.
SAMPLED_TENSORS, SAMPLED_VALUES = 32, 4096
MAX_OBJECTS = 20_000
# torch seeds itself with 64 random bits, and so does labrig. The seeds that people choose are smaller.
CHOSEN_SEEDS = 2**32


@dataclass(frozen=True)
class Description:
    """Hashes of one object.

    Args:
        options: The hash of its public numbers and texts.
        weights: For a module, the hashes of some of its tensors: first as they are, and then as they were
            before each run of this process that trained the module, the latest run first.
    """

    options: int
    weights: list[list[int]]


# For each object that a run has used, by its id, these are its descriptions before and after that run.
used_objects: dict[int, tuple[Description, Description]] = {}


@dataclass(frozen=True)
class GivenObjects:
    """The descriptions of an experiment's objects by key path, and whether the script has seeded torch."""

    descriptions: dict[str, Description]
    is_seeded: bool

    def as_entry(self) -> dict[str, Any]:
        """Return what run.json holds of the objects, which is nothing if there are none."""
        if not self.descriptions:
            return {}
        hashes = {path: [item.options, *item.weights[0]] for path, item in self.descriptions.items()}
        return {OBJECTS_KEY: {"seeded": self.is_seeded, "hashes": hashes}}

    def differing(self, info: dict[str, Any]) -> list[str]:
        """Return the key paths of the objects that are not those of the run with this run.json.

        If torch was not seeded, either then or now, a model has other weights at each start, so its weights
        do not count.
        """
        weights_count = self.is_seeded or info.get(OBJECTS_KEY, {}).get("seeded")
        return [
            path
            for path, description, (options, *weights) in self.pairs(info)
            if options != description.options or (weights_count and weights not in description.weights)
        ]

    def likeness(self, info: dict[str, Any]) -> tuple[int, int]:
        """Return a key that is larger, the more the objects are like those of the run with this run.json.

        It is the number of equal hashes, and then minus the number of trainings since the weights had them.
        """
        equal_count = recency = 0
        for _, description, (options, *weights) in self.pairs(info):
            counts = [len(set(enumerate(weights)) & set(enumerate(state))) for state in description.weights]
            equal_count += (options == description.options) + max(counts)
            recency -= counts.index(max(counts))
        return equal_count, recency

    def pairs(self, info: dict[str, Any]) -> Iterator[tuple[str, Description, list[int]]]:
        """Yield the key path, description and recorded hashes of each object that a run.json has too."""
        for path, hashes in info.get(OBJECTS_KEY, {}).get("hashes", {}).items():
            if path in self.descriptions:
                yield path, self.descriptions[path], hashes


@contextmanager
def describing_objects(plan: Call) -> Iterator[GivenObjects]:
    """Yield the descriptions of the plan's objects, for a block that trains with them.

    Training changes the objects, and a notebook gives them again to go on. So each is remembered as the block
    leaves it, and is later recognised in that state.
    """
    objects = dict(objects_in(plan))
    descriptions = {path: describe_with_history(value) for path, value in objects.items()}
    try:
        yield GivenObjects(descriptions, torch.initial_seed() < CHOSEN_SEEDS)
    finally:
        for path, value in objects.items():
            # A list allows no weak reference, and a GPU that has failed cannot be read.
            with suppress(TypeError, RuntimeError):
                weakref.finalize(value, used_objects.pop, id(value), None)
                used_objects[id(value)] = descriptions[path], describe(value)


def objects_in(plan: Call) -> Iterator[tuple[str, Any]]:
    """Yield the key path and the value of each built component, function and array in a plan."""
    for call in calls_in(plan):
        if call.ready_made is not None:
            yield ".".join(call.path), call.ready_made
        elif isinstance(call.component, FunctionType) and "<locals>" in call.component.__qualname__:
            yield ".".join(call.path), call.component
        for keys, value in leaves(call.arguments, lambda value: not isinstance(value, dict | list)):
            if isinstance(value, Tensor | np.ndarray | nn.Module | FunctionType | partial):
                yield ".".join(map(str, (*call.path, *keys))), value


def describe_with_history(value: Any) -> Description:
    """Return an object's description, in which what earlier runs did to the object does not count."""
    present = describe(value)
    if id(value) not in used_objects:
        return present
    before, after = used_objects[id(value)]
    if present.options == after.options:
        present = replace(present, options=before.options)
    if present.weights == after.weights:
        present = replace(present, weights=present.weights + before.weights)
    return present


def describe(value: Any) -> Description:
    """Return the description of an object as it is now."""
    if isinstance(value, Tensor | np.ndarray):
        return Description(hash_of_sample(value), [[]])
    options = {
        path: option
        for parent in walk_objects(
            [("", value)], public_objects, max_depth=4, max_objects=MAX_OBJECTS, restart_depth_at=nn.Module
        )
        for path, option in public_objects(*parent)
        # A path may be another at each start, and the fingerprints cover what its files hold.
        if isinstance(option, int | float) or (isinstance(option, str) and "/" not in option)
    }
    tensors = [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else []
    sampled_tensors = tensors[:: len(tensors) // SAMPLED_TENSORS + 1]
    return Description(digest(sorted(options.items())), [list(map(hash_of_sample, sampled_tensors))])


def public_objects(path: str, parent: Any) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of an object's public attributes, its items and its submodules."""
    for inner_path, value in held_objects(path, parent):
        step = inner_path.removeprefix(path)
        if not step.startswith("._") and step != ".training":
            yield inner_path, value
    if isinstance(parent, FunctionType):  # A loop may bind its variable as a default, as in `lambda x, k=k`.
        yield f"{path}.defaults", parent.__defaults__
    if isinstance(parent, nn.Module):
        yield from ((f"{path}.{name}", child) for name, child in parent.named_children())


def hash_of_sample(array: Tensor | np.ndarray) -> int:
    """Return a hash of some evenly spaced values of an array, or 0 if it has no ordinary values."""
    if isinstance(array, Tensor):
        is_ordinary = type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided
        if not is_ordinary or array.is_meta or array.is_nested:
            return 0
        array = array.detach()
    values = array.reshape(-1)
    return digest(values[:: len(values) // SAMPLED_VALUES + 1])
