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
COPIED_PARAMETER_BYTES = 16 << 20
SAMPLED_VALUES = 16  # of a parameter that is too large to copy


@contextmanager
def dry_running(parts: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Run the block without gradients, and then restore the parts of a model and the random generators.

    The block may set `training` of any module. Compiled code is run eagerly, since a compilation for a single
    call would be slow, and would hide the operations from whoever observes them.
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
    """What a forward pass may change in a model's parts: attributes, containers, generators and tensors.

    A forward pass seldom writes to a parameter, and a large model has no room for a second copy. So only the
    smallest parameters are copied, and of each other one a few values are kept to notice a change by.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        modules = [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]
        roots = [*modules, *(part for part in parts if not isinstance(part, nn.Module))]
        self.modes = [(module, module.training) for module in modules]
        self.packages = {package_of(base) for root in roots for base in type(root).__mro__}
        self.packages -= {"torch", *sys.stdlib_module_names}
        self.restorers: list[Callable[[], Any]] = []
        self.sampled_parameters: list[tuple[Tensor, Tensor]] = []
        parameters = []
        for _, value in walk_objects([("", root) for root in roots], self.held_by, max_depth=4):
            if not isinstance(value, Tensor):
                self.remember_object(value)
            elif isinstance(value, nn.Parameter) and is_plain(local_shard(value)):
                parameters.append(local_shard(value))
            elif is_plain(value):
                self.restorers.append(partial(restore_tensor, value, value.detach().clone()))
        self.remember_parameters(parameters)

    def is_part_of_model(self, value: Any) -> bool:
        """Return whether the value is a module, or of a class from the package of one of the model's parts.

        Other objects, such as a writer with its thread or torch's state of sharding, must be left alone.
        """
        return isinstance(value, nn.Module) or package_of(type(value)) in self.packages

    def held_by(self, path: str, holder: Any) -> Iterable[PathAndValue]:
        """Return the objects directly inside a container or a part of the model, for `walk_objects`."""
        if type(holder) in (*MUTABLE_CONTAINERS, tuple) or self.is_part_of_model(holder):
            return held_objects(path, holder)
        return ()

    def remember_object(self, value: Any) -> None:
        """Note how to restore a container's items, an object's attributes or a random generator's state."""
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
        """Copy the smallest parameters, up to COPIED_PARAMETER_BYTES in all, and sample the rest."""
        total_bytes = 0
        for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
            total_bytes += parameter.nbytes
            if total_bytes <= COPIED_PARAMETER_BYTES:
                self.restorers.append(partial(restore_tensor, parameter, parameter.detach().clone()))
            else:
                self.sampled_parameters.append((parameter, first_values(parameter)))

    def restore(self) -> None:
        """Put everything back, unless a parameter that was not copied has changed.

        In that case only the modes are put back. A model that rescales or merges its weights notes that in an
        attribute, which must go on agreeing with the weights.
        """
        if all(
            is_identical(values, first_values(parameter)) for parameter, values in self.sampled_parameters
        ):
            for restore in self.restorers:
                restore()
        for module, training in self.modes:
            module.training = training


def package_of(cls: type) -> str:
    """Return the name of the top-level package or module that defines a class."""
    return str(cls.__module__).partition(".")[0]


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and of no subclass, such as a quantized weight, but Parameter."""
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)


def first_values(tensor: Tensor) -> Tensor:
    """Return a copy of the first few values along the tensor's last axis."""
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
