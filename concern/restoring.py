"""Running a model once to observe it, and then undoing whatever that changed."""

import copy
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.attributes import PathAndValue, held_objects, walk_objects
from concern.seeding import CPU, preserving_generators
from concern.shards import local_shard
from concern.snapshots import are_unchanged
from concern.tensors import is_dense, is_identical

MUTABLE_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, set, deque)
COPIED_PARAMETER_BYTES = 16 << 20  # A snapshot copies at most this many bytes of parameters.
SAMPLED_VALUES = 16  # A snapshot keeps this many values of a parameter that is too large to copy.


@contextmanager
def dry_running(parts: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Run the block without gradients, and then restore the model's state and the random generators.

    This lets labrig observe a forward pass without affecting the run. `parts` holds the model, or the objects
    that it consists of. The block may switch any module between train and eval mode.

    Compiled code runs eagerly, since compiling for a single call would be slow, and would hide the operations
    from the observer.
    """
    snapshot = ModelSnapshot(parts)
    device_module = torch.get_device_module(device)
    device_state = None if device.type == CPU.type else device_module.get_rng_state(device)
    try:
        with preserving_generators(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        if device_state is not None:
            device_module.set_rng_state(device_state, device)
        snapshot.restore()


class ModelSnapshot:
    """A copy of the model state that a forward pass may change, for `restore` to put back.

    It covers attributes, containers, random generators and tensors. A forward pass seldom writes to a
    parameter, and a large model leaves no memory for a second copy. So only the smallest parameters are
    copied. For each larger parameter, a few values are kept in order to detect a change.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        """Record the state that a forward pass may change, so that `restore` can put it back.

        `parts` holds the model, or the objects that it consists of.
        """
        modules = [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]
        roots = [*modules, *(part for part in parts if not isinstance(part, nn.Module))]
        self.modes = [(module, module.training) for module in modules]
        self.packages = {package_of(base) for root in roots for base in type(root).__mro__}
        self.packages -= {"torch", *sys.stdlib_module_names}
        self.restorers: list[Callable[[], Any]] = []
        self.sampled_parameters: list[tuple[Tensor, Tensor]] = []
        parameters = []
        for _, value in walk_objects([("", root) for root in roots], self.children_to_walk, max_depth=4):
            if not isinstance(value, Tensor):
                self.remember_object(value)
            elif isinstance(value, nn.Parameter) and is_plain_tensor(local_shard(value)):
                parameters.append(local_shard(value))
            elif is_plain_tensor(value):
                self.restorers.append(partial(restore_tensor, value, value.detach().clone()))
            else:  # An 8-bit weight's first pass moves its scales from its attributes to its layer's.
                self.remember_object(value)
        self.remember_parameters(parameters)

    def is_part_of_model(self, value: Any) -> bool:
        """Return whether the value is an nn.Module, or its class comes from one of the model's packages.

        Other objects, such as a log writer with its thread or torch's sharding state, must not be restored.
        """
        return isinstance(value, nn.Module) or package_of(type(value)) in self.packages

    def children_to_walk(self, path: str, holder: Any) -> Iterable[PathAndValue]:
        """Return the objects directly inside `holder` if it is a container or a part of the model.

        `walk_objects` calls this method, and so does not descend into any other object.
        """
        if type(holder) in (*MUTABLE_CONTAINERS, tuple) or self.is_part_of_model(holder):
            return held_objects(path, holder)
        return ()

    def remember_object(self, value: Any) -> None:
        """Save a container's items, an object's attributes or a random generator's state for `restore`."""
        if type(value) in MUTABLE_CONTAINERS:
            self.restorers.append(partial(restore_container, value, copy.copy(value)))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self.restorers.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self.restorers.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self.restorers.append(partial(value.setstate, value.getstate()))
        elif self.is_part_of_model(value) and hasattr(value, "__dict__"):
            self.remember_object(vars(value))

    def remember_parameters(self, parameters: list[Tensor]) -> None:
        """Copy the smallest parameters, up to COPIED_PARAMETER_BYTES in all.

        For each remaining parameter, keep only the first few values, with which `restore` detects a change.
        """
        total_bytes = 0
        for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
            total_bytes += parameter.nbytes
            if total_bytes <= COPIED_PARAMETER_BYTES:
                self.restorers.append(partial(restore_tensor, parameter, parameter.detach().clone()))
            else:
                self.sampled_parameters.append((parameter, first_values(parameter)))

    def restore(self) -> None:
        """Restore the saved state, unless a parameter that was too large to copy has changed.

        In that case only the modules' `training` flags are restored. A model that rescales or merges its
        weights records this in an attribute, and resetting the attribute without the weights would make the
        two disagree.
        """
        large_parameters_are_unchanged = all(
            is_identical(values, first_values(parameter)) for parameter, values in self.sampled_parameters
        )
        if large_parameters_are_unchanged:
            for restore in self.restorers:
                restore()
        for module, training in self.modes:
            module.training = training


def package_of(cls: type) -> str:
    """Return the name of the top-level package or module that defines a class."""
    return str(cls.__module__).partition(".")[0]


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether this is a dense Tensor or Parameter, and not a subclass such as a quantized weight."""
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)


def first_values(tensor: Tensor) -> Tensor:
    """Return a copy of the first few values of the tensor's first row, as a cheap way to detect changes."""
    row = torch.atleast_1d(tensor.detach())
    return row[(slice(1),) * (row.ndim - 1)][..., :SAMPLED_VALUES].clone()


def restore_tensor(tensor: Tensor, earlier_values: Tensor) -> None:
    """Give the tensor its earlier values, in place. An unchanged tensor is not written to."""
    if tensor.shape != earlier_values.shape or tensor.dtype != earlier_values.dtype:
        tensor.data = earlier_values
    elif not is_identical(tensor, earlier_values):
        tensor.detach().copy_(earlier_values)


def restore_container(container: Any, earlier_copy: Any) -> None:
    """Give a dict, list, set or deque its earlier items, in place, if they have changed."""
    is_unchanged = are_unchanged(container, earlier_copy)
    if is_unchanged and isinstance(container, dict):
        is_unchanged = are_unchanged(container.values(), earlier_copy.values())
    if is_unchanged:
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(earlier_copy)
    else:
        container.update(earlier_copy)
