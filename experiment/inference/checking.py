"""Comparing an exported graph with the model that it came from."""

from collections.abc import Callable

import torch
from torch import Tensor

from concern.errors import RunError
from experiment.inference.graph import Graph

RELATIVE_TOLERANCE = 1e-3  # This is relative to each value, and to the median magnitude in its tensor.

RunGraph = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def check_export(graph: Graph, run_exported: RunGraph) -> float:
    """Run an exported graph on all examples, and return its largest difference from the original's outputs.

    Raise RunError if it fails on an example, or if a difference exceeds the graph's tolerance.
    """
    largest = 0.0
    for inputs, expected_outputs in graph.examples:
        shapes = ", ".join(f"`{name}` of {tuple(tensor.shape)}" for name, tensor in inputs.items())
        try:
            outputs = run_exported({name: tensor.clone() for name, tensor in inputs.items()})
        except Exception as error:  # The runtimes' errors have no common base.
            raise RunError(f"the exported model fails on {shapes}, so nothing was written: {error}") from None
        for name, expected in expected_outputs.items():
            output = outputs[name]
            if expected.is_floating_point():
                output, expected = output.clamp(min=graph.floor), expected.clamp(min=graph.floor)
            if problem := disagreement(output, expected, graph.tolerance):
                raise RunError(
                    f"on {shapes}, the exported model's `{name}` {problem}, so nothing was written. In eval "
                    "mode, the model may draw random numbers, keep state between calls, branch on a size, "
                    "or read a part of the batch that is no tensor"
                )
            largest = max(largest, largest_difference(output, expected))
    return largest


def largest_difference(output: Tensor, expected: Tensor) -> float:
    """Return the largest finite absolute difference between two tensors of one shape, or else 0."""
    differences = (output.double() - expected.double()).abs().nan_to_num(0, 0, 0)
    return float(differences.max()) if differences.numel() else 0.0


def disagreement(output: Tensor, expected: Tensor, tolerance: float | None) -> str | None:
    """Return a phrase for an error message that says how `output` differs from `expected`, or None if not.

    `output` comes from the exported model, and `expected` from the original. `tolerance` is the maximum
    absolute difference between floats. If it is None, the limit is relative to the size of the values.
    """
    if output.shape != expected.shape:
        return f"has the shape {tuple(output.shape)} and the original's {tuple(expected.shape)}"
    if not expected.is_floating_point():
        return None if torch.equal(output, expected) else "has other values than the original's"
    relative_limit = max(RELATIVE_TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
    output, expected = output.double(), expected.double()
    if tolerance is None:
        magnitudes = expected[expected.isfinite() & (expected != 0)].abs()
        # The median is used because the largest magnitude may be a mask value such as -1e9.
        typical = float(magnitudes.median()) if len(magnitudes) else 0
        agrees = torch.allclose(
            output, expected, relative_limit, relative_limit * typical + 1e-6, equal_nan=True
        )
    else:
        agrees = torch.allclose(output, expected, rtol=0, atol=tolerance)
    return (
        None
        if agrees
        else f"differs from the original's by up to {float((output - expected).abs().max()):.2g}"
    )
