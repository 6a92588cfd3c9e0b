"""The things in a batch that a loss may be a mean over, and how a forward pass reveals them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from concern.nested import KeyPath
from concern.tensors import tensors_by_path, tensors_in
from structure.label_trace import CROSS_ENTROPIES, is_integer_tensor

OPERATORS = {"ne": "!=", "eq": "==", "gt": ">", "le": "<=", "ge": ">=", "lt": "<"}
OPPOSITES = {"ne": "eq", "eq": "ne", "gt": "le", "le": "gt", "ge": "lt", "lt": "ge"}
COMPARISONS = {
    function: name
    for name in OPERATORS
    for function in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__"))
}
NAN_TESTS = (torch.isnan, Tensor.isnan, torch.isfinite, Tensor.isfinite)
INDEX_COUNTERS = (functional.one_hot, torch.bincount, Tensor.bincount)
POSITIONS = {"": slice(None), "[:, 1:]": slice(1, None), "[:, :-1]": slice(None, -1)}


@dataclass(frozen=True)
class Factor:
    """A weight for each entry of one of a batch's tensors, such as whether a label is not the padding.

    Args:
        kind: One of OPERATORS, which compares the entries with `number`; `finite`; `value`, for the entries
            themselves; or `class weight`, which looks them up in `table`.
    """

    path: KeyPath
    kind: str
    number: float = 0
    table: Tensor | None = field(default=None, compare=False)

    def weights(self, values: Tensor) -> Tensor:
        """Return the weight of each entry of `values`, the batch's tensor at `path`."""
        if self.table is not None:
            return self.table.to(values.device)[values.long().clamp(0, len(self.table) - 1)]
        if self.kind in OPERATORS:
            return getattr(values, self.kind)(self.number)
        return values.isfinite() if self.kind == "finite" else values

    def __str__(self) -> str:
        name = "batch" + "".join(f"[{key!r}]" for key in self.path)
        if self.kind in OPERATORS:
            return f"({name} {OPERATORS[self.kind]} {self.number})"
        return name if self.kind == "value" else f"{self.kind}({name})"


@dataclass(frozen=True)
class Count:
    """A function that returns the denominator of a batch's mean loss: the sum of a product of factors.

    Args:
        positions: A key of POSITIONS. A loss that shifts its labels leaves out one end of each sequence.
    """

    factors: tuple[Factor, ...]
    positions: str = ""

    def __call__(self, batch: Any) -> Tensor | None:
        """Return the count for a batch, or None if the batch is of another kind and lacks a tensor."""
        tensors = tensors_by_path(batch)
        if not all(factor.path in tensors for factor in self.factors):
            return None
        weights, *others = (factor.weights(tensors[factor.path]) for factor in self.factors)
        for other_weights in others:
            weights = weights * other_weights
        if self.positions:
            weights = weights[:, POSITIONS[self.positions]]
        return weights.sum(dtype=torch.float32 if weights.is_floating_point() else None)

    def __str__(self) -> str:
        return f"sum({' * '.join(f'{factor}{self.positions}' for factor in self.factors)})"


@dataclass(frozen=True)
class Sum:
    """The finding that a loss is a sum over its samples, so that the losses of batches add up.

    Args:
        names: The logged values that add up: the loss and its terms. A model's metrics are still means.
    """

    names: tuple[str, ...] = ("loss",)

    def scaled_to_whole(self, values: dict[str, Any], weight: float) -> dict[str, Any]:
        """Return a batch's logged values, scaled so that a mean by `weight` adds up those that are sums."""
        return values | {name: values[name] / weight for name in self.names if weight and name in values}


# How the losses of batches combine into the loss of one large batch.
Reduction = Count | Sum | Literal["samples"]


class BatchTrace(TorchFunctionMode):
    """A context that records how a forward pass tests and looks up the values of a batch's tensors.

    Attributes:
        factors: The tests and lookups. Each maps to False if it is only a cross-entropy's `ignore_index`,
            which the user's data may never contain.
        index_paths: The paths of the tensors that may have been used as indices.
    """

    def __init__(self, batch: Any) -> None:
        super().__init__()
        # This has each tensor that was computed from the batch alone, which stops its id from being reused.
        self.origins = {id(tensor): (path, tensor) for path, tensor in tensors_by_path(batch).items()}
        self.factors: dict[Factor, bool] = {}
        self.index_paths: set[KeyPath] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and record the call if an argument was computed from the batch alone."""
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        derived = [self.origins[id(tensor)] for tensor in tensors if id(tensor) in self.origins]
        if not derived:
            return result
        path = derived[0][0]
        if func in CROSS_ENTROPIES:
            arguments = inspect.signature(func).bind(*args, **kwargs)
            arguments.apply_defaults()
            self.note_cross_entropy(arguments.arguments)
            return result
        if func in COMPARISONS and len(args) == 2 and type(args[1]) in (int, float):
            for kind in (COMPARISONS[func], OPPOSITES[COMPARISONS[func]]):
                self.factors[Factor(path, kind, args[1])] = True
        elif func in NAN_TESTS:
            self.factors[Factor(path, "finite")] = True
        elif func is Tensor.__getitem__ and id(args[1]) in self.origins and is_integer_tensor(args[1]):
            self.note_class_weights(path, args[0])
        if len(derived) == len(tensors):
            self.origins.update({id(tensor): (path, tensor) for tensor in tensors_in(result)})
        if len(derived) < len(tensors) or func in INDEX_COUNTERS:
            self.index_paths.update(path for path, tensor in derived if is_integer_tensor(tensor))
        return result

    def note_cross_entropy(self, arguments: dict[str, Any]) -> None:
        """Record the ignored label and the class weights of a cross-entropy call on labels of the batch."""
        if id(arguments["target"]) in self.origins and is_integer_tensor(arguments["target"]):
            path = self.origins[id(arguments["target"])][0]
            self.factors.setdefault(Factor(path, "ne", arguments["ignore_index"]), False)
            self.note_class_weights(path, arguments["weight"])

    def note_class_weights(self, path: KeyPath, table: Tensor | None) -> None:
        """Record `table`, which the labels at `path` index, as class weights if it is a vector of floats."""
        if table is not None and table.ndim == 1 and table.is_floating_point():
            self.factors[Factor(path, "class weight", table=table.detach().cpu().clone())] = True


def possible_counts(factors: list[Factor], tensors: dict[KeyPath, Tensor], size: int) -> Iterator[Count]:
    """Yield each count that a product of `size` of the factors gives for a batch's `tensors`."""
    for positions in POSITIONS:
        for chosen in combinations(factors, size):
            shapes = {tensors[factor.path].shape for factor in chosen}
            if len(shapes) == 1 and (len(shapes.pop()) > 1 or not positions):
                yield Count(chosen, positions)
