"""Hashing the Python objects that a script passes to an experiment, to distinguish the script's runs.

config.yaml records little more than such an object's class. The models of a loop over seeds, or datasets with
different strengths of noise, differ only in these hashes.
"""

import weakref
from collections.abc import Iterator, Sequence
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
from experiment.provenance.weight_statistics import Statistics, may_be_redrawn, statistics_of

OBJECTS_KEY = "objects"  # This is the key in run.json.
SAMPLED_TENSORS, SAMPLED_VALUES = 32, 4096
MAX_OBJECTS = 20_000
# torch seeds itself with 64 random bits, and so does labrig. A seed below this limit was chosen by a person.
CHOSEN_SEEDS = 2**32


@dataclass(frozen=True)
class Description:
    """Hashes that identify an object which a script passed to an experiment, such as a model or a dataset.

    Args:
        options: The hash of the object's public numbers and strings, or of an array's values.
        weights: For a module, lists with the hashes of some of its tensors. The first list is for its current
            weights. One more follows for the weights before each run that trained it in this process, the
            latest run first.
        statistics: For a module, a summary of each of those tensors, before this process trained it.
    """

    options: int
    weights: list[list[int]]
    statistics: Sequence[Statistics] = ()

    def had_weights(self, hashes: list[int]) -> bool:
        """Return whether the module has or had these weights. A run may have recorded only the first few."""
        return any(state[: len(hashes)] == hashes for state in self.weights)


# For each object that a run has used, by its id, these are its descriptions before and after that run.
used_objects: dict[int, tuple[Description, Description]] = {}
# For the recorded weights of each run that this process has taken up, these are those of the model it gave.
weights_by_record: dict[tuple[int, ...], list[int]] = {}


@dataclass(frozen=True)
class GivenObjects:
    """The hashes of the objects that a script passed to an experiment, by their dotted paths in the config.

    `is_seeded` says whether the script has seeded torch.
    """

    descriptions: dict[str, Description]
    is_seeded: bool

    def as_entry(self) -> dict[str, Any]:
        """Return the objects' hashes as an entry to merge into run.json, or `{}` if there are none."""
        if not self.descriptions:
            return {}
        hashes = {path: [item.options, *item.weights[0]] for path, item in self.descriptions.items()}
        statistics = {path: item.statistics for path, item in self.descriptions.items() if item.statistics}
        return {OBJECTS_KEY: {"seeded": self.is_seeded, "hashes": hashes, "statistics": statistics}}

    def differing(self, info: dict[str, Any]) -> list[str]:
        """Return the dotted paths of the objects that differ from those in `info`, a run's run.json."""
        return [
            path
            for path, description, (options, *weights) in self.pairs(info)
            if options != description.options
            or not (description.had_weights(weights) or self.is_redrawn(path, weights, info))
        ]

    def is_redrawn(self, path: str, recorded: list[int], info: dict[str, Any]) -> bool:
        """Return whether the module at `path` differs from a run's only in being initialised without a seed.

        `recorded` has the hashes of the weights that the run began with, and `info` is its run.json. A run
        that this process has given another model belongs to that model, as in a loop over an ensemble.
        """
        description, record = self.descriptions[path], info[OBJECTS_KEY]
        if self.is_seeded or record.get("seeded"):
            return False
        if owner := weights_by_record.get(tuple(recorded)):
            return description.had_weights(owner)
        earlier_statistics = record.get("statistics", {}).get(path, ())
        tensors = zip(
            recorded, description.weights[-1], earlier_statistics, description.statistics, strict=False
        )
        return all(
            earlier_hash == present_hash or may_be_redrawn(Statistics(*earlier), present)
            for earlier_hash, present_hash, earlier, present in tensors
        )

    def take_up(self, info: dict[str, Any]) -> None:
        """Note that the run with this run.json belongs to these objects, for the rest of this process."""
        for _, description, (_, *weights) in self.pairs(info):
            weights_by_record[tuple(weights)] = description.weights[-1]

    def likeness(self, info: dict[str, Any]) -> tuple[int, int]:
        """Return a sort key for how well the objects match those recorded in `info`, a run's run.json.

        Larger is better. The first item is the number of equal hashes. The second breaks ties in favour of
        the latest run: it is minus the number of times that the modules were trained since they had the
        recorded weights.
        """
        equal_count = recency = 0
        for _, description, (options, *weights) in self.pairs(info):
            counts = [len(set(enumerate(weights)) & set(enumerate(state))) for state in description.weights]
            equal_count += (options == description.options) + max(counts)
            recency -= counts.index(max(counts))
        return equal_count, recency

    def pairs(self, info: dict[str, Any]) -> Iterator[tuple[str, Description, list[int]]]:
        """Yield `(dotted path, current hashes, recorded hashes)` for each object in run.json (`info`).

        An object that the script no longer passes is skipped.
        """
        for path, hashes in info.get(OBJECTS_KEY, {}).get("hashes", {}).items():
            if path in self.descriptions:
                yield path, self.descriptions[path], hashes


@contextmanager
def describing_objects(plan: Call) -> Iterator[GivenObjects]:
    """Yield the hashes of the Python objects in an experiment's `plan`, around a block that trains with them.

    Training modifies the objects, and a notebook may pass them again to continue the run. So each object is
    hashed again after the block, which lets a later call recognise it as the same object.
    """
    objects = dict(objects_in(plan))
    descriptions = {path: describe_with_history(value) for path, value in objects.items()}
    given_objects = GivenObjects(descriptions, torch.initial_seed() < CHOSEN_SEEDS)
    try:
        yield given_objects
    finally:
        given_objects.take_up(given_objects.as_entry())
        for path, value in objects.items():
            # A list allows no weak reference, and a GPU that has failed cannot be read.
            with suppress(TypeError, RuntimeError):
                weakref.finalize(value, used_objects.pop, id(value), None)
                used_objects[id(value)] = descriptions[path], describe(value)


def objects_in(plan: Call) -> Iterator[tuple[str, Any]]:
    """Yield `(dotted path, object)` for each Python object that a script put into the experiment's config.

    These are already built components, modules, functions and arrays. `plan` is the config's tree of
    constructor calls.
    """
    for call in calls_in(plan):
        if call.ready_made is not None:
            yield ".".join(call.path), call.ready_made
        elif isinstance(call.component, FunctionType) and "<locals>" in call.component.__qualname__:
            yield ".".join(call.path), call.component
        for keys, value in leaves(call.arguments, lambda value: not isinstance(value, dict | list)):
            if isinstance(value, Tensor | np.ndarray | nn.Module | FunctionType | partial):
                yield ".".join(map(str, (*call.path, *keys))), value


def describe_with_history(value: Any) -> Description:
    """Return an object's hashes, allowing for the changes that earlier runs in this process made to it.

    If the object is still as such a run left it, it gets the `options` hash from before that run, and the
    earlier hashes of its weights are appended. It then still matches the record of that run.
    """
    present = describe(value)
    if id(value) not in used_objects:
        return present
    before, after = used_objects[id(value)]
    if present.options == after.options:
        present = replace(present, options=before.options)
    if present.weights == after.weights:
        present = replace(present, weights=present.weights + before.weights, statistics=before.statistics)
    return present


def describe(value: Any) -> Description:
    """Return hashes of an object's public numbers and strings, and of a sample of its weights if it has any.

    For a tensor or an array, a sample of its values is hashed instead.
    """
    if isinstance(value, Tensor | np.ndarray):
        return Description(hash_of_sample(value), [[]])
    options = {
        path: option
        for parent in walk_objects(
            [("", value)], public_objects, max_depth=4, max_objects=MAX_OBJECTS, restart_depth_at=nn.Module
        )
        for path, option in public_objects(*parent)
        # Paths are skipped: they may differ at each launch, and the data's fingerprints cover their files.
        if isinstance(option, int | float) or (isinstance(option, str) and "/" not in option)
    }
    tensors = [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else []
    stride = len(tensors) // SAMPLED_TENSORS + 1
    hashes = list(map(hash_of_sample, tensors[::stride]))
    if stride > 1:  # Two models may differ only in a tensor between those, such as a head.
        hashes.append(digest([hash_of_sample(tensor) for tensor in tensors]))
    statistics = [statistics_of(sample_of(tensor)) for tensor in tensors[::stride]]
    return Description(digest(sorted(options.items())), [hashes], statistics)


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
    """Return a hash of some evenly spaced values of an array or tensor.

    The result is 0 for a tensor that cannot be read so.
    """
    return digest(sample_of(array))  # The checksum of no bytes is 0.


def sample_of(array: Any) -> Any:
    """Return some evenly spaced values of an array or tensor.

    There are none of a sparse, nested or meta tensor, or of one of a subclass.
    """
    if isinstance(array, Tensor):
        is_ordinary = type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided
        if not is_ordinary or array.is_meta or array.is_nested:
            return torch.empty(0)
        array = array.detach()
    values = array.reshape(-1)
    return values[:: len(values) // SAMPLED_VALUES + 1]
