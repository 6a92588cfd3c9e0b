"""A model as a function from named tensors to named tensors, which is what an exported file holds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

# For each input and output, this holds the name of each axis whose size is free.
FreeAxes = Mapping[str, Mapping[int, str]]


class Example(NamedTuple):
    """The inputs of one call of a graph, with the outputs that the original model gives for them."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class Graph:
    """What the exporter turns into an ONNX file or a torch.export program.

    Args:
        module: Takes the inputs in order, and returns the only output or a dict of all.
        examples: The first is traced, and the exported file must agree with all.
        free_axes: The axes whose size may differ from the first example's.
        examples_in_words: Starts the sentence that reports the check, as "On batches of 1, 2" does.
        facts: Values for the file's metadata that only this graph has.
        multiples: For a free axis by name, the number that its size is always a multiple of.
        tolerance: The most by which an output may differ. By default, the limit is relative to the values.
        floor: Outputs below this count as equal to it, as log-probabilities do where a class is impossible.
        states_inner_shapes: Whether an ONNX file lists the shapes of the values inside the graph, which
            decide some of ONNX Runtime's fusions.
        onnx_translations: For each custom operator in the module, the function that writes it in ONNX.
        has_no_size_logic: Whether the module's code is known to take the same course at every size. Its ONNX
            file can then come from a trace at one size, which is several times as quick.
    """

    module: nn.Module
    examples: list[Example]
    free_axes: FreeAxes
    examples_in_words: str
    facts: dict[str, Any] = field(default_factory=dict)
    multiples: Mapping[str, int] = field(default_factory=dict)
    tolerance: float | None = None
    floor: float = -math.inf
    states_inner_shapes: bool = True
    onnx_translations: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    has_no_size_logic: bool = False

    def signature(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return the `dtype` and `shape` of each of the `inputs` and `outputs`. A free size is its name."""
        return {
            side: {name: self.form_of(name, tensor) for name, tensor in tensors.items()}
            for side, tensors in self.examples[0]._asdict().items()
        }

    def form_of(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """Return the `dtype` and `shape` of the input or output `name`, of which `tensor` is an example."""
        shape = [self.free_axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)]
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}
