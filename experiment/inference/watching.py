"""Learning what a model reads and what it draws at random, by watching its calls to torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from experiment.inference.nested import Place, tensors_in

DRAWS: dict[Any, str] = {
    torch.randn: "noise",
    torch.randn_like: "noise",
    torch.rand: "uniform_noise",
    torch.rand_like: "uniform_noise",
}
# These hand a tensor's values to Python, where they can no longer be followed.
TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")
}


class Watch(TorchFunctionMode):
    """Follows the values of a batch's tensors through memory, so views and changes in place count too."""

    def __init__(self, tensors: Mapping[Place, Tensor]) -> None:
        super().__init__()
        self.sources = {memory_of(tensor): {place} for place, tensor in tensors.items()}
        self.touched: set[Place] = set()  # if only for a shape, or for a loss that is then dropped
        self.seen_by_python: set[Place] = set()
        self.draws: list[tuple[str, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [args, kwargs]
        sources, memories = self.behind(given), set(map(memory_of, tensors_in(given).values()))
        self.touched |= sources
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in TO_PYTHON:
            self.seen_by_python |= sources
        if func in DRAWS:
            self.draws.append((DRAWS[func], result.clone()))
        for tensor in tensors_in(args[0] if name == "__setitem__" else result).values():
            if memory_of(tensor) in memories:
                self.sources[memory_of(tensor)] = self.behind(tensor) | sources
            else:  # fresh memory, which an earlier tensor may have had
                self.sources[memory_of(tensor)] = set(sources)
        return result

    def behind(self, value: Any) -> set[Place]:
        """The batch's tensors that went into this value."""
        tensors = tensors_in(value).values()
        return {place for tensor in tensors for place in self.sources.get(memory_of(tensor), ())}


def memory_of(tensor: Tensor) -> int:
    return (tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0) or id(tensor)


class GivenDraws(TorchFunctionMode):
    """Answers a model's random draws with these tensors, in turn."""

    def __init__(self, draws: Sequence[Tensor]) -> None:
        super().__init__()
        self.draws = list(draws)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.draws.pop(0).clone() if func in DRAWS and self.draws else func(*args, **kwargs or {})
