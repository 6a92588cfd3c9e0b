"""A model as a function from named tensors to named tensors, which is what an exported file holds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

# The free (dynamic) axes of each input and output, as `{tensor name: {axis: axis name}}`.
FreeAxes = Mapping[str, Mapping[int, str]]


class Example(NamedTuple):
    """The inputs of one call of a graph, with the outputs that the original model gives for them."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class Graph:
    """A module with example inputs and dynamic axes, ready for export to ONNX or a torch.export program.

    Args:
        module: Takes the input tensors in order, and returns one tensor or a dict of tensors.
        examples: The first is traced, and the exported file must reproduce the outputs of all.
        free_axes: The dynamic axes of each input and output.
        examples_in_words: The start of the sentence that reports the check, such as "On batches of 1, 2".
        facts: Further values for the file's metadata.
        multiples: By the name of a dynamic axis, the number that its size is always a multiple of.
        tolerance: The maximum absolute error of an output. By default, the limit is relative to the values.
        floor: Outputs are clamped to this minimum before they are compared, so that very low
            log-probabilities need not match.
        states_inner_shapes: Whether an ONNX file lists the shapes of intermediate values, which enable some
            of ONNX Runtime's operator fusions.
        onnx_translations: For each custom operator in the module, the function that translates it to ONNX.
        has_no_size_logic: Whether the module's control flow is known not to depend on sizes. Its ONNX file
            can then be traced with static shapes, which is several times faster.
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
        """Return the `dtype` and `shape` of each tensor by name, under the keys `inputs` and `outputs`.

        A dynamic axis appears in a shape by its name, as in `["batch", 3, 32, 32]`.
        """
        return {
            kind: {name: self.tensor_spec(name, tensor) for name, tensor in tensors.items()}
            for kind, tensors in self.examples[0]._asdict().items()
        }

    def tensor_spec(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """Return the `dtype` and `shape` of the input or output `name`, of which `tensor` is an example."""
        shape = [self.free_axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)]
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}
