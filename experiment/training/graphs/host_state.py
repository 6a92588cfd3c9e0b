"""Detecting changes in the Python values that a step depends on, which make its CUDA graph stale.

A graph bakes in each such value, a dropout rate for example, as it was during the capture.
"""

import itertools
import logging
import operator
import threading
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from concern.attributes import PathAndValue, walk_objects
from concern.code_origin import is_library_instance, is_user_module
from concern.digests import digest
from concern.snapshots import (
    GENERATOR_TYPES,
    are_unchanged,
    generator_state,
    is_unchanged,
    is_unmanaged_generator,
)
from concern.tensors import is_dense
from experiment.distributed.parallelism import Parallelism
from experiment.optim.joint import JointOptimizer
from experiment.run.progress import Progress
from experiment.training.compiling import BlockCompiler, CompiledModel
from experiment.training.graphs.host_parts import ValueReader, readers_of
from experiment.training.hook_count import count_registered_hooks
from experiment.training.length import RunLength
from experiment.training.settings import TrainSettings
from experiment.training.step_weighting import StepWeighting
from experiment.training.updater import Updater

MAX_ITEMS = 1000  # For a longer container, only the length is compared.
MAX_ARRAY_BYTES = 1 << 16  # A larger array on the host is not compared.
CONTAINER_TYPES = (dict, list, tuple, set, deque)
REQUIRES_GRAD = operator.attrgetter("requires_grad")

# Objects of these types change as the run goes on, and a model's result does not depend on what they hold.
EXEMPT_TYPES = (
    *(BlockCompiler, CompiledModel),
    *(JointOptimizer, Parallelism, Progress, RunLength, StepWeighting, TrainSettings, Updater),
    *(Optimizer, LRScheduler, torch.amp.GradScaler, torch.utils.data.DataLoader, RemovableHandle),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, tqdm),
    *(threading.Thread, threading.Event, threading.Condition),
)
# These types are exempt too, but cannot be imported here. If a library renames one, its objects are compared
# like any other, which costs time and changes no result.
EXEMPT_TYPE_NAMES = (
    ("experiment.experiment", "Experiment"),  # Its module imports this package.
    ("triton.runtime.jit", "KernelInterface"),
    ("torch._dynamo.eval_frame", "_TorchDynamoContext"),  # It holds the settings of a compiled model.
)


class HostSnapshot:
    """A record of all Python values reachable from some objects, to detect when a CUDA graph is stale.

    The record is compared with the live objects before each replay, so it keeps the values in flat lists,
    which are fast to compare.

    Args:
        roots: The objects to start from, by the names that messages give them. A root is traversed even if
            its type is in EXEMPT_TYPES.
        device: The graph's device. A replay reads the current contents of a tensor there, so such a tensor's
            values are not compared.
        ignored: One more object that is not traversed.
    """

    def __init__(self, roots: dict[str, Any], device: torch.device, ignored: Any = None) -> None:
        """Record all Python values reachable from `roots`, to detect later that a CUDA graph is stale.

        The values of tensors on `device` are not recorded, and the object `ignored` is not traversed.
        """
        self.device = device
        self.root_ids = set(map(id, roots.values()))
        self.readers: list[ValueReader] = []
        self.tensor_paths: dict[Tensor, str] = {}
        # Most containers are empty, since each module has a dozen for hooks. They have a quicker check.
        self.empty_containers: list[Any] = []
        self.empty_paths: list[str] = []
        objects = walk_objects(
            roots.items(), self.children_of, restart_depth_at=nn.Module, visited={id(ignored)}
        )
        for path, value in objects:
            self.add(path, value)
        self.read_functions = [reader.read for reader in self.readers]
        self.value_counts = [len(list(read())) for read in self.read_functions]
        self.values = self.read_values()
        self.tensor_metadata = self.read_tensor_metadata()
        self.hook_count = count_registered_hooks()

    def should_traverse(self, value: Any) -> bool:
        """Return whether the snapshot should descend into `value`, and compare its contents one by one.

        It does not descend into tensors, arrays, random generators, counters, empty or very long containers,
        or exempt objects such as loggers.
        """
        if isinstance(value, (Tensor, np.ndarray, *GENERATOR_TYPES, itertools.count)):
            return False
        if isinstance(value, CONTAINER_TYPES):
            return 0 < len(value) <= MAX_ITEMS
        return id(value) in self.root_ids or not is_exempt(value)

    def children_of(self, path: str, value: Any) -> Iterator[PathAndValue]:
        """Yield the attribute path and value of all that is directly inside an object, then of its class."""
        if self.should_traverse(value):
            for reader in readers_of(path, value):
                yield from zip(
                    [reader.path + suffix for suffix in reader.suffixes], reader.read(), strict=True
                )
            yield path, type(value)

    def add(self, path: str, value: Any) -> None:
        """Register one object, so that `find_change` checks it. Objects nested in it are added separately.

        What is compared depends on the object: the items or attributes of a traversed object, the address of
        a tensor on the device, the digest of a small array on the host, a random generator's state, or the
        length of any other container.
        """
        if self.should_traverse(value):
            self.readers += [reader for reader in readers_of(path, value) if reader.can_change]
        elif isinstance(value, Tensor) and value.device.type == self.device.type:
            if is_dense(value):
                self.tensor_paths[value] = path
        elif isinstance(value, Tensor | np.ndarray):
            if value.nbytes <= MAX_ARRAY_BYTES:
                self.readers.append(ValueReader(path, [""], lambda: [digest(value)]))
        elif is_unmanaged_generator(value):
            self.readers.append(ValueReader(path, [""], lambda: [generator_state(value)]))
        elif isinstance(value, CONTAINER_TYPES) and value:
            self.readers.append(ValueReader(path, [""], lambda: [len(value)]))
        elif isinstance(value, CONTAINER_TYPES):
            self.empty_containers.append(value)
            self.empty_paths.append(path)

    def read_values(self) -> list[Any]:
        """Return the current value of everything that the snapshot watches, in one flat list."""
        return list(itertools.chain.from_iterable(map(operator.call, self.read_functions)))

    def read_tensor_metadata(self) -> list[Any]:
        """Return the address of each tensor on the device, followed by the `requires_grad` of each."""
        return [*map(Tensor.data_ptr, self.tensor_paths), *map(REQUIRES_GRAD, self.tensor_paths)]

    def find_change(self) -> str | None:
        """Return the path of a value that has changed since the snapshot, such as "model.scale", or None."""
        if any(self.empty_containers):
            return next(itertools.compress(self.empty_paths, self.empty_containers))
        values = self.read_values()
        if not are_unchanged(values, self.values):
            return self.path_of_changed_value()
        self.values = values  # Equal values may have been set anew, and identity is quicker to compare.
        tensor_metadata = self.read_tensor_metadata()
        if tensor_metadata == self.tensor_metadata:
            return None
        paths = [*self.tensor_paths.values()] * 2
        return next(itertools.compress(paths, map(operator.ne, tensor_metadata, self.tensor_metadata)))

    def path_of_changed_value(self) -> str:
        """Return the attribute path of the first value that differs from the snapshot, for a message.

        This is the slow search that `find_change` runs after its fast comparison has found a difference.
        """
        start = 0
        for reader, length in zip(self.readers, self.value_counts, strict=True):
            values = list(reader.read())
            earlier_values = self.values[start : start + length]
            start += length
            if len(values) != length:
                return reader.path
            for suffix, value, earlier_value in zip(reader.suffixes, values, earlier_values, strict=True):
                if not is_unchanged(value, earlier_value):
                    return reader.path + suffix
        return "the model"

    def has_new_hooks(self) -> bool:
        """Return whether any hook has been registered with torch since the snapshot.

        Tensor hooks and global module hooks are not reachable from the snapshot's root objects, so
        `find_change` would miss them.
        """
        return count_registered_hooks() != self.hook_count


def is_exempt(value: Any) -> bool:
    """Return whether a HostSnapshot skips this object: a library's module, or one of the exempt types."""
    if isinstance(value, ModuleType):
        return not is_user_module(value)
    return isinstance(value, EXEMPT_TYPES) or any(
        is_library_instance(value, module_name, class_name) for module_name, class_name in EXEMPT_TYPE_NAMES
    )
