"""Turning a Graph into a torch.export program, and that program into ONNX or into a .pt2 file."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from concern.errors import InputError
from concern.extras import require
from concern.tensors import bytes_in
from experiment.inference.graph import Graph

OPSET = 18
UNLIMITED = 2**24  # A bound above this is torch's own, such as the largest index, and none of the model's.
LARGEST_ONNX = 2**31 - 1  # This is protobuf's limit, in bytes.


def require_onnx_can_hold(graph: Graph) -> None:
    """Raise InputError if a library for ONNX is missing, or if the weights do not fit in one ONNX file."""
    for library in ("onnx", "onnxruntime", "onnxscript"):
        require(library)
    if bytes_in([*graph.module.parameters(), *graph.module.buffers()]) > LARGEST_ONNX:
        raise InputError("the weights pass ONNX's limit of 2 GiB for a file; export to .pt2 or .safetensors")


def trace_program(graph: Graph, with_free_sizes: bool = True) -> ExportedProgram:
    """Return the graph as a torch.export program, or raise InputError if the model branches on values.

    Without `with_free_sizes`, the program takes only the sizes of the first example.
    """
    inputs = graph.examples[0].inputs
    zeros = tuple(tensor.new_zeros(tensor.shape) for tensor in inputs.values())  # A .pt2 file keeps these.
    shapes = dynamic_shapes(graph) if with_free_sizes else None
    with explaining_failure("torch.export cannot follow the model", ".safetensors"), torch.no_grad():
        return torch.export.export(graph.module, zeros, dynamic_shapes=shapes, strict=False)


def dynamic_shapes(graph: Graph) -> tuple[dict[int, Any] | None, ...]:
    """Return the free axes of each of the graph's inputs, in the form that torch.export takes."""
    # torch takes a size of 1 for a constant, so no multiple may be less than twice its factor.
    sizes = {name: factor * Dim(f"{name}_in_steps", min=2) for name, factor in graph.multiples.items()}
    return tuple(
        {axis: sizes.get(axis_name, Dim.DYNAMIC) for axis, axis_name in graph.free_axes[name].items()} or None
        for name in graph.examples[0].inputs
    )


def largest_sizes(program: ExportedProgram, graph: Graph) -> dict[str, int]:
    """Return the size of each free axis past which the model's code takes another course, if it has one.

    A program refuses larger sizes, but ONNX Runtime does not.
    """
    bounds = {str(symbol): sizes.upper for symbol, sizes in program.range_constraints.items()}
    traced_values: dict[Any, Any] = {node.name: node.meta.get("val") for node in program.graph.nodes}
    limits = {}
    for name, node_name in zip(graph.examples[0].inputs, program.graph_signature.user_inputs, strict=True):
        for axis, axis_name in graph.free_axes[name].items():
            bound = bounds.get(str(traced_values[node_name].shape[axis]), UNLIMITED)
            if bound < UNLIMITED:
                limits[axis_name] = int(bound)
    return limits


def convert_to_onnx(program: ExportedProgram, graph: Graph, with_free_sizes: bool = True) -> Any:
    """Return the program as an `onnx.ModelProto`, with the graph's names for its inputs, outputs and axes.

    `with_free_sizes` says how the program was traced. The file's sizes are free in either case.
    """
    inputs, outputs = graph.examples[0]
    with explaining_failure("the model cannot be put in ONNX's terms", ".pt2 or .safetensors"):
        converted: Any = torch.onnx.export(
            program,
            (),
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
            optimize=False,
            custom_translation_table=dict(graph.onnx_translations),
        )
        if not with_free_sizes:
            free_the_sizes(converted.model.graph, graph)
        converted.optimize()
        proto = converted.model_proto
    for value in [*proto.graph.input, *proto.graph.output]:
        for axis, axis_name in graph.free_axes[value.name].items():
            size = value.type.tensor_type.shape.dim[axis]
            if size.dim_param:  # The converter's own names are like `s0` and `s1`.
                size.dim_param = axis_name
    for node in proto.graph.node:
        del node.metadata_props[:]  # These are stack traces, with the paths of the user's machine.
    if not graph.states_inner_shapes:
        del proto.graph.value_info[:]
    return proto


def free_the_sizes(onnx_graph: Any, graph: Graph) -> None:
    """Make an `onnxscript.ir.Graph` that was traced at one size declare the free axes of `graph`, in place.

    The shapes of all inner values are forgotten, since the optimizer would take them for constants.
    """
    for node in onnx_graph:
        for value in node.outputs:
            value.shape = None
    signature = graph.signature()
    forms = signature["inputs"] | signature["outputs"]
    for value in [*onnx_graph.inputs, *onnx_graph.outputs]:
        value.shape = require("onnxscript").ir.Shape(forms[value.name]["shape"])


def serialize_program(program: ExportedProgram, extra_files: Mapping[str, str]) -> bytes:
    """Return the content of a .pt2 file that holds the program and these texts, by their file names."""
    buffer = io.BytesIO()
    with explaining_failure("the program cannot be saved", ".safetensors"):
        torch.export.save(program, buffer, extra_files=dict(extra_files))
    return buffer.getvalue()


@contextlib.contextmanager
def explaining_failure(failure: str, other_formats: str) -> Iterator[None]:
    """Silence torch's exporters, and turn an error of theirs into an InputError that starts with `failure`.

    They print pages about their own workings. The message keeps the cause and the line of the user's code.
    """
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{failure}, so nothing was written: {cause_of(error)}{place_of(error)}\n"
            f"Change the model there, or export to {other_formats}"
        ) from None
    finally:
        logging.disable(disabled_level)


def cause_of(error: BaseException) -> str:
    """Return the start of the message of an exporter's innermost error, in plainer words if it is known."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    has_bullet = len(lines) > 1 and lines[1].startswith("-")
    cause = " ".join(lines[: 2 if has_bullet else 1])[:400]
    if "data-dependent" in cause:
        return "its course depends on the values in a tensor, which a graph cannot (try torch.where)"
    if "specialized" in cause or "Constraints violated" in cause:
        return f"it works for only one size of input, as when `len(x)` stands for `x.shape[0]` ({cause})"
    return cause or type(error).__name__


def place_of(error: BaseException) -> str:
    """Return a line that names the last place in the model's code that an error passed, or an empty text."""
    other_code = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<", contextlib.__file__)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(other_code)
    ]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
