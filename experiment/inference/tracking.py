"""Finding which tensors a model reads and which random numbers it draws, by intercepting its torch calls."""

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
# These functions and methods return a tensor's values to Python, where they can no longer be tracked.
FUNCTIONS_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")
}


class InputTracker(TorchFunctionMode):
    """A context manager that records which of a batch's tensors each torch result was computed from.

    The exporter uses this to choose a graph's inputs. Tensors are identified by their storage, so views and
    in-place changes are tracked too.

    Attributes:
        used_paths: The key paths of the batch's tensors that any call used, even just for a shape or for a
            discarded loss.
        paths_read_by_python: The key paths of the batch's tensors whose values, or values computed from them,
            were read by a call such as `item()`.
        draws: The graph input's name and the returned tensor of each call such as `torch.randn`, in order.
    """

    def __init__(self, tensors: Mapping[KeyPath, Tensor]) -> None:
        """Prepare to track what is computed from a batch's `tensors`, which are given by their key paths."""
        super().__init__()
        self.sources_by_memory = {storage_key(tensor): {path} for path, tensor in tensors.items()}
        self.used_paths: set[KeyPath] = set()
        self.paths_read_by_python: set[KeyPath] = set()
        self.draws: list[tuple[str, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run one torch call, and mark its results as depending on its arguments' batch tensors."""
        sources = self.sources_of([args, kwargs])
        argument_memories = set(map(storage_key, tensors_by_path([args, kwargs]).values()))
        self.used_paths |= sources
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in FUNCTIONS_TO_PYTHON:
            self.paths_read_by_python |= sources
        if func in DRAW_NAMES:
            self.draws.append((DRAW_NAMES[func], result.clone()))
        # `x[index] = value` returns nothing, and changes its first argument.
        for tensor in tensors_by_path(args[0] if name == "__setitem__" else result).values():
            if storage_key(tensor) in argument_memories:
                self.sources_by_memory[storage_key(tensor)] = self.sources_of(tensor) | sources
            else:  # The storage is new, so any entry for its address belongs to a freed tensor.
                self.sources_by_memory[storage_key(tensor)] = set(sources)
        return result

    def sources_of(self, value: Any) -> set[KeyPath]:
        """Return the key paths of the batch's tensors from which any tensor inside `value` was computed."""
        tensors = tensors_by_path(value).values()
        return {path for tensor in tensors for path in self.sources_by_memory.get(storage_key(tensor), ())}


def storage_key(tensor: Tensor) -> int:
    """Return a key that a tensor shares with its views: its storage's address, or its `id` if it has none."""
    address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
    return address or id(tensor)


class GivenDraws(TorchFunctionMode):
    """A context manager in which calls such as `torch.randn` return the given tensors, in order.

    The exporter uses this to turn a model's random draws into inputs of the graph.
    """

    def __init__(self, draws: Sequence[Tensor]) -> None:
        """Store the tensors that calls such as `torch.randn` will return, in order."""
        super().__init__()
        self.draws = list(draws)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in DRAW_NAMES and self.draws:
            return self.draws.pop(0).clone()
        return func(*args, **kwargs or {})
