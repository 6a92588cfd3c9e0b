"""Learning which tensors a model reads and what it draws at random, by following its calls to torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from concern.nested import KeyPath
from concern.tensors import tensors_by_path

# torch's functions that draw random numbers, with the name of the graph's input that replaces each.
DRAW_NAMES: dict[Any, str] = {
    torch.randn: "noise",
    torch.randn_like: "noise",
    torch.rand: "uniform_noise",
    torch.rand_like: "uniform_noise",
}
# These functions and methods of torch hand a tensor's values to Python, where they cannot be followed.
FUNCTIONS_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")
}


class InputTracker(TorchFunctionMode):
    """A context that records which of a batch's tensors each result of torch was computed from.

    It goes by a tensor's memory, so views and changes in place count too.

    Attributes:
        used_paths: The batch's tensors that any call used, if only for a shape or for a loss that is dropped.
        paths_read_by_python: The batch's tensors whose values, or values computed from them, left torch.
        draws: The name and the values of each random draw, in order.
    """

    def __init__(self, tensors: Mapping[KeyPath, Tensor]) -> None:
        super().__init__()
        self.sources_by_memory = {memory_of(tensor): {path} for path, tensor in tensors.items()}
        self.used_paths: set[KeyPath] = set()
        self.paths_read_by_python: set[KeyPath] = set()
        self.draws: list[tuple[str, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        sources = self.sources_of([args, kwargs])
        argument_memories = set(map(memory_of, tensors_by_path([args, kwargs]).values()))
        self.used_paths |= sources
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in FUNCTIONS_TO_PYTHON:
            self.paths_read_by_python |= sources
        if func in DRAW_NAMES:
            self.draws.append((DRAW_NAMES[func], result.clone()))
        for tensor in tensors_by_path(args[0] if name == "__setitem__" else result).values():
            if memory_of(tensor) in argument_memories:
                self.sources_by_memory[memory_of(tensor)] = self.sources_of(tensor) | sources
            else:  # The memory is fresh, though a tensor that has been freed may have had its address.
                self.sources_by_memory[memory_of(tensor)] = set(sources)
        return result

    def sources_of(self, value: Any) -> set[KeyPath]:
        """Return the paths of the batch's tensors that went into any tensor inside this value."""
        tensors = tensors_by_path(value).values()
        return {path for tensor in tensors for path in self.sources_by_memory.get(memory_of(tensor), ())}


def memory_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views: its storage's address, or else its own id."""
    address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    return address or id(tensor)


class GivenDraws(TorchFunctionMode):
    """A context in which a model's random draws return these tensors, in turn."""

    def __init__(self, draws: Sequence[Tensor]) -> None:
        super().__init__()
        self.draws = list(draws)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in DRAW_NAMES and self.draws:
            return self.draws.pop(0).clone()
        return func(*args, **kwargs or {})
