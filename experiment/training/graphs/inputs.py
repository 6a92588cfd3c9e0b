"""A graph's inputs. Tensors are copied into its own; any other value is fixed at the capture."""

import copy
import dataclasses
import io
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from data.loading.contents import attributes
from data.loading.digests import PLAIN, is_dense

Path = tuple[Any, ...]  # keys and indices, from a batch down


def map_leaves(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A leaf is a tensor, or anything that holds none. A dict is always looked into."""
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(item, change, (*path, key))
        return changed
    if isinstance(value, list | tuple) and holds_tensors(value):
        items = [map_leaves(item, change, (*path, place)) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(instance, name, map_leaves(getattr(value, name), change, (*path, name)))
        return instance
    return change(path, value)


def holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        holds_tensors(one) if isinstance(one, list | tuple) else isinstance(one, Tensor | Mapping)
        for one in items
    )


class Unread:
    """Stands in for a value such as a list of file names during a capture, and notes any use of itself."""

    def __init__(self, note: Callable[[], None]) -> None:
        object.__setattr__(self, "note", note)

    def used(self, *arguments: Any) -> NoReturn:
        object.__getattribute__(self, "note")()
        raise TypeError("the model reads a value of the batch that is not a tensor")

    # Other uses, such as arithmetic, fail by themselves. `isinstance` asks for the attribute `__class__`.
    __getattribute__ = __bool__ = __len__ = __iter__ = __getitem__ = __index__ = __float__ = used
    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = used  # type: ignore[assignment]


class Inputs:
    """A step's batches, taken apart. Steps with equal `key`s can share a graph.

    `read` has the paths of the values that are not tensors, and that the model is known to use.
    """

    def __init__(self, batches: list[Any], read: set[Path]) -> None:
        self.batches, self.read = batches, read
        self.tensors: dict[Tensor, Path] = {}  # each once, with its first place among leaves, and that path
        self.unread: set[Path] = set()
        self.forms: list[Hashable] = []
        for batch in batches:
            map_leaves(batch, self.take_in)
        self.key = tuple(self.forms)

    def take_in(self, path: Path, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            first = self.tensors.setdefault(leaf, (len(self.forms), *path))
            strides = leaf.stride() if leaf.layout == torch.strided else object()  # which equals no other
            self.forms.append((first, path, leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad))
        elif leaf is None or isinstance(leaf, bool):  # `is` tells them apart unseen
            self.forms.append((path, leaf))
        elif path in self.read:
            self.forms.append((path, fixed_form(leaf)))
        else:
            self.unread.add(path)
            self.forms.append(path)

    def objection(self, device: torch.device) -> str | None:
        """After a step: why a graph's copy of the batches would not have done as well."""
        now = Inputs(self.batches, self.read)
        if now.key != self.key or list(map(id, now.tensors)) != list(map(id, self.tensors)):
            return "the step adds, replaces or removes items of its batch; change a copy, as `dict(batch)`"
        for tensor, (_, *path) in self.tensors.items():
            if tensor.requires_grad:
                return f"`{batch_name(path)}` requires a gradient; compute it in the loss function"
            if tensor.device.type != device.type:
                return f"`{batch_name(path)}` is not on the GPU"
            if not is_dense(tensor) or has_gaps(tensor):
                return f"`{batch_name(path)}` is not contiguous"
        return None

    def for_capture(self, tensors: list[Tensor], used: set[Path]) -> list[Any]:
        """The batches with these tensors in place of their own. `used` gets the paths of values once used."""
        own = dict(zip(self.tensors, tensors, strict=True))

        def replace(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return own[leaf]
            return Unread(partial(used.add, path)) if path in self.unread else leaf

        return [map_leaves(batch, replace) for batch in self.batches]


def batch_name(path: Iterable[Any]) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def has_gaps(tensor: Tensor) -> bool:
    """Or overlaps. A copy then has other strides, for which kernels may round otherwise."""
    return torch.empty_like(tensor, device="meta").stride() != tensor.stride()


def fixed_form(value: Any) -> Hashable:
    """Equal for values that are equal throughout. One that holds a tensor in some way equals no other."""

    class Plain(pickle.Pickler):
        def persistent_id(self, inner: Any) -> None:
            if isinstance(inner, Tensor):
                raise pickle.PicklingError

    file = io.BytesIO()
    try:
        Plain(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()
    return file.getvalue()


def function_key(function: Any) -> Any:
    """Equal for functions with the same code and variables, such as a lambda that each step makes anew."""
    if isinstance(function, PLAIN):
        return type(function), function
    if isinstance(function, MethodType):
        return id(function.__self__), function.__func__
    if isinstance(function, partial):
        keywords = [(name, function_key(value)) for name, value in function.keywords.items()]
        return function_key(function.func), *map(function_key, function.args), *keywords
    if isinstance(function, FunctionType):
        held = [*attributes(function).values(), *(function.__defaults__ or ())]
        held += (function.__kwdefaults__ or {}).values()
        return function.__code__, *(function_key(one) if isinstance(one, PLAIN) else id(one) for one in held)
    return id(function)
