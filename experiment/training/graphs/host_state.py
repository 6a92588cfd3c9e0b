"""A snapshot of the Python values that a step may depend on. A graph holds each as it was at the capture."""

import itertools
import logging
import operator
import threading
from collections import OrderedDict, deque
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
from concern.errors import InputError
from concern.snapshots import GENERATOR_TYPES, are_unchanged, generator_state, is_own_generator, is_unchanged
from concern.tensors import is_dense
from experiment.optim.joint import JointOptimizer
from experiment.run.progress import Progress
from experiment.training.graphs.host_parts import HostPart, parts_of
from experiment.training.length import RunLength
from experiment.training.settings import TrainSettings
from experiment.training.updater import Updater

MAX_ITEMS = 1000  # Of a longer container, only the length is compared.
MAX_ARRAY_BYTES = 1 << 16  # A larger array on the host is not compared.
CONTAINER_TYPES = (dict, list, tuple, set, deque)
REQUIRES_GRAD = operator.attrgetter("requires_grad")

# Objects of these types change as the run goes on, and a model's result does not depend on what they hold.
EXEMPT_TYPES = (
    *(JointOptimizer, Progress, RunLength, TrainSettings, Updater),
    *(Optimizer, LRScheduler, torch.amp.GradScaler, torch.utils.data.DataLoader, RemovableHandle),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, tqdm),
    *(threading.Thread, threading.Event, threading.Condition),
)
# These types are exempt too, but cannot be imported here. If a library renames one, its objects are compared
# like any other, which costs time and changes no result.
EXEMPT_TYPE_NAMES = (
    ("experiment.experiment", "Experiment"),  # Its module lies above this folder.
    ("triton.runtime.jit", "KernelInterface"),
    ("torch._dynamo.eval_frame", "_TorchDynamoContext"),  # It holds the settings of a compiled model.
)

handles_made_here = itertools.count()


class HostSnapshot:
    """The Python values that some objects held when the snapshot was taken, down through all that they hold.

    It is compared before each replay, so it keeps the values in flat lists.

    Args:
        roots: The objects, by the names that messages give them. A root is never exempt.
        device: A replay reads the present contents of a tensor on this device, so only its address counts.
        ignored: One more object that is not looked into.
    """

    def __init__(self, roots: dict[str, Any], device: torch.device, ignored: Any = None) -> None:
        self.device = device
        self.root_ids = set(map(id, roots.values()))
        self.parts: list[HostPart] = []
        self.tensor_paths: dict[Tensor, str] = {}
        # Most containers are empty, since each module has a dozen for hooks. They have a quicker check.
        self.empty_containers: list[Any] = []
        self.empty_paths: list[str] = []
        objects = walk_objects(roots.items(), self.held_by, restart_depth_at=nn.Module, visited={id(ignored)})
        for path, value in objects:
            self.add(path, value)
        self.readers = [part.read for part in self.parts]
        self.part_lengths = [len(list(read())) for read in self.readers]
        self.values = self.read_values()
        self.tensor_facts = self.read_tensor_facts()
        self.hook_count = count_registered_hooks()

    def is_looked_into(self, value: Any) -> bool:
        """Return whether the values inside an object are compared one by one, and are followed further."""
        if isinstance(value, (Tensor, np.ndarray, *GENERATOR_TYPES, itertools.count)):
            return False
        if isinstance(value, CONTAINER_TYPES):
            return 0 < len(value) <= MAX_ITEMS
        return id(value) in self.root_ids or not is_exempt(value)

    def held_by(self, path: str, value: Any) -> Iterator[PathAndValue]:
        """Yield the path and value of everything directly inside an object, and lastly the object's class."""
        if self.is_looked_into(value):
            for part in parts_of(path, value):
                yield from zip([part.path + suffix for suffix in part.suffixes], part.read(), strict=True)
            yield path, type(value)

    def add(self, path: str, value: Any) -> None:
        """Add one object to what is compared, without the other objects that it holds."""
        if self.is_looked_into(value):
            self.parts += [part for part in parts_of(path, value) if part.can_change]
        elif isinstance(value, Tensor) and value.device.type == self.device.type:
            if is_dense(value):
                self.tensor_paths[value] = path
        elif isinstance(value, Tensor | np.ndarray):
            if value.nbytes <= MAX_ARRAY_BYTES:
                self.parts.append(HostPart(path, [""], lambda: [digest(value)]))
        elif is_own_generator(value):
            self.parts.append(HostPart(path, [""], lambda: [generator_state(value)]))
        elif isinstance(value, CONTAINER_TYPES) and value:
            self.parts.append(HostPart(path, [""], lambda: [len(value)]))
        elif isinstance(value, CONTAINER_TYPES):
            self.empty_containers.append(value)
            self.empty_paths.append(path)

    def read_values(self) -> list[Any]:
        """Return the present values of all the parts, in one flat list."""
        return list(itertools.chain.from_iterable(map(operator.call, self.readers)))

    def read_tensor_facts(self) -> list[Any]:
        """Return the address of each tensor on the device, followed by the `requires_grad` of each."""
        return [*map(Tensor.data_ptr, self.tensor_paths), *map(REQUIRES_GRAD, self.tensor_paths)]

    def find_change(self) -> str | None:
        """Return the path of something that has changed since the snapshot, or None if nothing has."""
        if any(self.empty_containers):
            return next(itertools.compress(self.empty_paths, self.empty_containers))
        values = self.read_values()
        if not are_unchanged(values, self.values):
            return self.path_of_changed_value()
        self.values = values  # Equal values may have been set anew, and identity is quicker to compare.
        tensor_facts = self.read_tensor_facts()
        if tensor_facts == self.tensor_facts:
            return None
        paths = [*self.tensor_paths.values()] * 2
        return next(itertools.compress(paths, map(operator.ne, tensor_facts, self.tensor_facts)))

    def path_of_changed_value(self) -> str:
        """Return the path of the first value that differs from the snapshot, once one is known to."""
        start = 0
        for part, length in zip(self.parts, self.part_lengths, strict=True):
            values = list(part.read())
            earlier_values = self.values[start : start + length]
            start += length
            if len(values) != length:
                return part.path
            for suffix, value, earlier_value in zip(part.suffixes, values, earlier_values, strict=True):
                if not is_unchanged(value, earlier_value):
                    return part.path + suffix
        return "the model"

    def has_new_hooks(self) -> bool:
        """Return whether any hook has been registered with torch since the snapshot.

        A tensor's hooks, and those for all modules, are not among the values that the roots hold.
        """
        return count_registered_hooks() != self.hook_count


def is_exempt(value: Any) -> bool:
    """Return whether the object is of an exempt type or is a library, so that it is not looked into."""
    if isinstance(value, ModuleType):
        return not is_user_module(value)
    return isinstance(value, EXEMPT_TYPES) or any(
        is_library_instance(value, module_name, class_name) for module_name, class_name in EXEMPT_TYPE_NAMES
    )


def count_registered_hooks() -> int:
    """Return how many hooks the program has registered with torch so far, on any tensor or module.

    torch numbers the handles of all hooks in one sequence, so the number of a new handle gives the count,
    once the handles that this function has made are taken off.
    """
    return RemovableHandle(OrderedDict()).id - next(handles_made_here)


def require_countable_hooks() -> None:
    """Raise InputError unless `count_registered_hooks` is seen to count a hook with this version of torch."""
    try:
        count = count_registered_hooks()
        torch.empty(0, requires_grad=True).register_hook(lambda gradient: None)
        is_counted = count_registered_hooks() > count
    except (AttributeError, TypeError):
        is_counted = False
    if not is_counted:
        raise InputError(
            f"`cuda_graph`: with torch {torch.__version__}, labrig cannot tell when a hook is registered, so "
            "a graph might leave one out; set `train.cuda_graph: false`, or use another version of torch"
        )
