"""The inputs of a CUDA graph.

A batch's tensors are copied into the graph's static input tensors before each replay. Its other values, such
as strings and numbers, are baked into the graph during the capture.
"""

import io
import pickle
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from concern.attributes import SCALAR_TYPES, stored_attributes
from concern.nested import KeyPath, Unreadable, leaves, map_leaves
from concern.tensors import is_dense


class StepInputs:
    """The batches of one step, split into their `tensors` and a cache `key` for CUDA graphs.

    Steps with equal keys can share a graph. The key covers the nesting of the batches, the shape and dtype of
    each tensor, and the non-tensor values that the model is known to read.

    Args:
        read_paths: The key paths, within a batch, of the non-tensor values that the model is known to read.
    """

    def __init__(self, batches: list[Any], read_paths: set[KeyPath]) -> None:
        """Split a step's batches into their tensors and a cache key for CUDA graphs.

        `read_paths` are the key paths, within a batch, of the non-tensor values that the model is known to
        read.
        """
        self.batches = batches
        self.read_paths = read_paths
        # Each tensor is listed once, with the number and then the path of the first leaf that holds it.
        self.tensors: dict[Tensor, tuple[Any, ...]] = {}
        self.unread_paths: set[KeyPath] = set()
        leaf_keys: list[Hashable] = []
        for batch in batches:
            for path, leaf in leaves(batch, is_plain_sequence):
                leaf_keys.append(self.add_leaf(len(leaf_keys), path, leaf))
        self.key = tuple(leaf_keys)

    def add_leaf(self, number: int, path: KeyPath, leaf: Any) -> Hashable:
        """Record one value from the batches, and return its contribution to the CUDA graph's cache key.

        `number` is the value's index among all the leaves of the step's batches, and `path` is its key path
        within its batch. A tensor contributes its metadata. Most other values contribute only their path,
        unless the model is known to read them.
        """
        if isinstance(leaf, Tensor):
            first_place = self.tensors.setdefault(leaf, (number, *path))
            # A new object equals no other, so a tensor without strides never shares a graph.
            strides = leaf.stride() if leaf.layout == torch.strided else object()
            return first_place, path, leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad
        if leaf is None or isinstance(leaf, bool):  # No placeholder could detect a test with `is` on these.
            return path, leaf
        if path in self.read_paths:
            return path, value_key(leaf)
        self.unread_paths.add(path)
        return path

    def find_obstacle(self, device: torch.device) -> str | None:
        """Return why a CUDA graph could not work on copies of these batches, or None if it could.

        Call this after the step has run, so that it detects any change that the step made to its batches.
        """
        after_step = StepInputs(self.batches, self.read_paths)
        if after_step.key != self.key or list(map(id, after_step.tensors)) != list(map(id, self.tensors)):
            return "the step adds, replaces or removes items of its batch; change a copy, as `dict(batch)`"
        for tensor, (_, *path) in self.tensors.items():
            if tensor.requires_grad:
                return f"`{batch_expression(path)}` requires a gradient; compute it in the loss function"
            if tensor.device.type != device.type:
                return f"`{batch_expression(path)}` is not on the GPU"
            if not is_dense(tensor) or has_gaps_or_overlaps(tensor):
                return f"`{batch_expression(path)}` is not contiguous"
        return None

    def batches_for_capture(self, graph_tensors: list[Tensor], newly_read_paths: set[KeyPath]) -> list[Any]:
        """Return copies of the batches for a CUDA graph capture, with `graph_tensors` as their tensors.

        Each non-tensor value that the model is not known to read is replaced by a placeholder. If the model
        uses a placeholder, the placeholder raises an error and adds its path to `newly_read_paths`.
        """
        replacements = dict(zip(self.tensors, graph_tensors, strict=True))

        def replace(path: KeyPath, leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return replacements[leaf]
            if path in self.unread_paths:
                return Unreadable(partial(newly_read_paths.add, path))
            return leaf

        return [map_leaves(batch, replace, is_plain_sequence) for batch in self.batches]


def is_plain_sequence(value: Any) -> bool:
    """Return whether the value is a list or tuple with no tensor or mapping in it, like a list of file names.

    Such a sequence counts as one value, so that its length does not matter unless the model reads it.
    """
    if not isinstance(value, (list, tuple)):
        return False
    for item in value:
        if isinstance(item, (list, tuple)):
            if not is_plain_sequence(item):
                return False
        elif isinstance(item, (Tensor, Mapping)):
            return False
    return True


def batch_expression(path: Iterable[Any]) -> str:
    """Return a key path as a Python expression for a message, such as `batch['image']`."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


def has_gaps_or_overlaps(tensor: Tensor) -> bool:
    """Return whether the tensor has gaps or overlaps in memory.

    A CUDA graph's copy of such a tensor would have different strides, which can change the rounding of
    results.
    """
    return torch.empty_like(tensor, device="meta").stride() != tensor.stride()


class TensorRefusingPickler(pickle.Pickler):
    """A pickler that raises PicklingError when it meets a tensor."""

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, Tensor):
            raise pickle.PicklingError


def value_key(value: Any) -> Hashable:
    """Return a hashable key for a non-tensor value in a batch. Equal keys imply equal values.

    The key is the pickled value. A value that holds a tensor, or that cannot be pickled, gets a key that
    equals no other. labrig's `digest` would not do: it may leave out a part of the value, and a replayed CUDA
    graph would then use an outdated value.
    """
    file = io.BytesIO()
    try:
        TensorRefusingPickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()
    return file.getvalue()


def function_key(function: Any) -> Any:
    """Return a key that is equal for callables with the same code and the same bound values.

    So a loss function that is a new lambda at each step still finds its CUDA graph. Bound scalars are
    compared by their value, and other objects by their identity.
    """
    if isinstance(function, SCALAR_TYPES):  # It is an argument of a `partial`, or a bound value.
        return type(function), function
    if isinstance(function, MethodType):
        return id(function.__self__), function.__func__
    if isinstance(function, partial):
        keywords = [(name, function_key(value)) for name, value in function.keywords.items()]
        return function_key(function.func), *map(function_key, function.args), *keywords
    if isinstance(function, FunctionType):
        values = [*stored_attributes(function).values(), *(function.__defaults__ or ())]
        values += (function.__kwdefaults__ or {}).values()
        keys = [function_key(value) if isinstance(value, SCALAR_TYPES) else id(value) for value in values]
        return function.__code__, *keys
    return id(function)
