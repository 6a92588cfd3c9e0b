"""The Python values that a step may depend on. A graph holds each as it was at the capture."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from data.loading.contents import attributes, slots_of
from data.loading.digests import PLAIN, digest, is_dense
from data.loading.watch import GENERATORS, GLOBAL_GENERATORS, generator_state, same_items
from experiment.training.graphs.places import is_users
from experiment.training.trainer import Trainer

DEEPEST = 8  # objects, counted from the nearest module
MOST_ITEMS = 1000  # of a longer container, only the length is compared
LARGEST_ARRAY = 1 << 16  # bytes
CONTAINERS = (dict, list, tuple, set, deque)
MACHINERY = ("torch", "triton", "experiment", "logging", "threading", "tqdm")
REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Part(NamedTuple):
    path: str
    names: list[str]  # of the values that `read` gave at first
    read: Callable[[], Iterable[Any]]


class HostState:
    """How the roots, and all that they hold, looked when this was made. It is compared before each replay."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self.parts: list[Part] = []
        self.tensors: dict[Tensor, str] = {}
        self.empty: dict[str, Any] = {}  # most containers, since each module has a dozen for hooks
        queue, seen = deque((path, root, 0) for path, root in roots.items()), set(map(id, roots.values()))
        while queue:
            path, value, depth = queue.popleft()
            for inner_path, inner in self.take_in(path, value, is_root=not depth):
                if not (isinstance(inner, PLAIN) or id(inner) in seen or depth == DEEPEST):
                    seen.add(id(inner))
                    queue.append((inner_path, inner, 1 if isinstance(inner, nn.Module) else depth + 1))
        self.reads = [part.read for part in self.parts]
        self.lengths = [len(list(read())) for read in self.reads]
        self.values, self.storage = self.read_values(), self.read_storage()
        self.hooks_made = RemovableHandle.next_id

    def has_new_hooks(self) -> bool:
        """Those of a tensor, and those for all modules, are not among what the roots hold."""
        return RemovableHandle.next_id != self.hooks_made

    def take_in(self, path: str, value: Any, is_root: bool) -> list[tuple[str, Any]]:
        """Returns what the value holds, with the path of each."""
        if isinstance(value, Tensor) and value.device.type == self.device.type:
            if is_dense(value):  # a replay reads its present contents, as long as they stay in place
                self.tensors[value] = path
        elif isinstance(value, Tensor | np.ndarray):
            if value.nbytes <= LARGEST_ARRAY:
                self.parts.append(Part(path, [""], lambda: [digest(value)]))
        elif isinstance(value, (*GENERATORS, count)):
            if value not in GLOBAL_GENERATORS:
                self.parts.append(Part(path, [""], lambda: [generator_state(value)]))
        elif isinstance(value, CONTAINERS) and not value:
            self.empty[path if path not in self.empty else f"{path} ({len(self.empty)})"] = value
        elif isinstance(value, CONTAINERS) and len(value) > MOST_ITEMS:
            self.parts.append(Part(path, [""], lambda: [len(value)]))
        elif is_root or not is_machinery(value):
            parts = list(parts_of(path, value))
            self.parts += parts
            paths = [part.path + name for part in parts for name in part.names]
            held = [inner for part in parts for inner in part.read()]
            return [*zip(paths, held, strict=True), (path, type(value))]
        return []

    def read_values(self) -> list[Any]:
        return list(chain.from_iterable(map(operator.call, self.reads)))

    def read_storage(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(REQUIRES_GRAD, self.tensors)]

    def change(self) -> str | None:
        """The path of something that has changed."""
        if any(self.empty.values()):
            return next(path for path, container in self.empty.items() if container)
        values, storage = self.read_values(), self.read_storage()
        if not same_items(values, self.values):
            return self.changed_part()
        self.values = values  # equal ones may have been set anew, and identity is quicker to compare
        if storage == self.storage:
            return None
        paths = [*self.tensors.values()] * 2
        return next(path for path, now, old in zip(paths, storage, self.storage, strict=True) if now != old)

    def changed_part(self) -> str:
        start = 0
        for part, length in zip(self.parts, self.lengths, strict=True):
            now, before = list(part.read()), self.values[start : start + length]
            start += length
            if len(now) != length:
                return part.path
            for name, one, other in zip(part.names, now, before, strict=True):
                if not same_items([one], [other]):
                    return part.path + name
        return "the model"


def is_machinery(value: Any) -> bool:
    """Parts of torch and of the loop change as they run, and a model's result does not depend on them."""
    if isinstance(value, nn.Module | Trainer):
        return False
    if isinstance(value, type):
        return not is_users_module(sys.modules.get(value.__module__))
    if isinstance(value, ModuleType):
        return not is_users_module(value)
    return isinstance(value, Optimizer) or type(value).__module__.partition(".")[0] in MACHINERY


def is_users_module(module: ModuleType | None) -> bool:
    if file := getattr(module, "__file__", None):
        return is_users(file)
    return module is sys.modules["__main__"]  # a notebook


def parts_of(path: str, value: Any) -> Iterator[Part]:
    if isinstance(value, dict):
        # A module's children and parameters are named as its attributes.
        owner, _, last = path.rpartition(".")
        is_registry = last in ("_modules", "_parameters", "_buffers")
        keys = [key if isinstance(key, PLAIN) else place for place, key in enumerate(dict.keys(value))]
        names = [f".{key!s}" if is_registry else f"[{key!r:.40}]" for key in keys]
        yield Part(owner if is_registry else path, names, partial(dict.values, value))
    elif isinstance(value, list | tuple | set | deque):
        yield Part(path, [f"[{place}]" for place in range(len(value))], value.__iter__)
    elif isinstance(value, FunctionType):
        yield from function_parts(value)
    elif isinstance(value, MethodType):
        yield Part(type(value.__self__).__name__, ["", ""], (value.__self__, value.__func__).__iter__)
    elif isinstance(value, property | staticmethod | classmethod):
        yield Part(path, [""], [value.fget if isinstance(value, property) else value.__func__].__iter__)
    elif isinstance(value, type):
        names = [name for name in vars(value) if name == "__call__" or not name.startswith("__")]
        yield variables(value.__name__, vars(value), names)
        yield Part(value.__name__, [""] * len(value.__bases__), value.__bases__.__iter__)
    elif isinstance(value, partial) or slots_of(type(value)):  # type: ignore[arg-type]
        yield Part(path, [f".{name}" for name in attributes(value)], lambda: attributes(value).values())
    elif type(value).__dictoffset__:
        yield Part(path, [f".{name}" for name in vars(value)], vars(value).values)


def function_parts(function: FunctionType) -> Iterator[Part]:
    if is_users(function.__code__.co_filename):
        used = [name for name in names_in(function.__code__) if name in function.__globals__]
        yield variables(function.__module__, function.__globals__, used)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            cell.cell_contents  # noqa: B018
            yield Part(name, [""], partial(map, operator.attrgetter("cell_contents"), [cell]))


def variables(path: str, namespace: Any, names: list[str]) -> Part:
    return Part(path, [f".{name}" for name in names], partial(map, namespace.get, names))


def names_in(code: CodeType) -> list[str]:
    inner = [name for one in code.co_consts if isinstance(one, CodeType) for name in names_in(one)]
    return list(dict.fromkeys([*code.co_names, *inner]))
