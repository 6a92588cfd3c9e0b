"""Turning a Graph into a torch.export program, and that program into ONNX or into a .pt2 file."""

import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from concern.code_origin import is_labrig_file, is_user_file
from concern.errors import InputError
from concern.extras import require
from concern.tensors import bytes_in
from experiment.inference.graph import Graph

OPSET = 18
# A size bound above this comes from torch, such as its largest index, and not from the model.
UNLIMITED = 2**24
MAX_ONNX_BYTES = 2**31 - 1  # This is protobuf's limit, in bytes.


def require_onnx_can_hold(graph: Graph) -> None:
    """Raise InputError if a library for ONNX is missing, or if the weights do not fit in one ONNX file."""
    for library in ("onnx", "onnxruntime", "onnxscript"):
        require(library)
    if bytes_in([*graph.module.parameters(), *graph.module.buffers()]) > MAX_ONNX_BYTES:
        raise InputError("the weights pass ONNX's limit of 2 GiB for a file; export to .pt2 or .safetensors")


def trace_program(graph: Graph, with_free_sizes: bool = True) -> ExportedProgram:
    """Trace the graph with torch.export. Raise InputError if that fails, as on data-dependent control flow.

    If `with_free_sizes` is false, all shapes are static, and equal to those of the first example.
    """
    inputs = graph.examples[0].inputs
    # A .pt2 file stores its example inputs, so zeros are traced instead of real data.
    zeros = tuple(tensor.new_zeros(tensor.shape) for tensor in inputs.values())
    shapes = dynamic_shapes(graph) if with_free_sizes else None
    with explaining_failure("torch.export cannot follow the model", ".safetensors"), torch.no_grad():
        return torch.export.export(graph.module, zeros, dynamic_shapes=shapes, strict=False)


def dynamic_shapes(graph: Graph) -> tuple[dict[int, Any] | None, ...]:
    """Return the `dynamic_shapes` argument of `torch.export.export` for the graph's inputs."""
    # torch treats a size of 1 as static, so a size that is a multiple of a factor starts at twice the factor.
    sizes = {name: factor * Dim(f"{name}_in_steps", min=2) for name, factor in graph.multiples.items()}
    return tuple(
        {axis: sizes.get(axis_name, Dim.DYNAMIC) for axis, axis_name in graph.free_axes[name].items()} or None
        for name in graph.examples[0].inputs
    )


def largest_sizes(program: ExportedProgram, graph: Graph) -> dict[str, int]:
    """Return the maximum size of each dynamic axis for which torch.export found one, by axis name.

    Above such a size, the model's code would take a branch that was not traced. The exported program refuses
    larger inputs, but ONNX Runtime does not, so labrig stores and checks the limits.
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


def operator_libraries(program: ExportedProgram) -> list[str]:
    """Return the installed libraries, such as torchvision, whose custom operators the program calls.

    A library registers its operators under its own name, and must be imported before the program is loaded.
    """
    graphs = [module.graph for module in program.graph_module.modules() if hasattr(module, "graph")]
    namespaces = {getattr(node.target, "namespace", "") for graph in graphs for node in graph.nodes}  # type: ignore[union-attr]
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in namespaces}
    return sorted(
        name for name, file in files.items() if file and not (is_user_file(file) or is_labrig_file(file))
    )


def convert_to_onnx(program: ExportedProgram, graph: Graph, with_free_sizes: bool = True) -> Any:
    """Return the program as an `onnx.ModelProto`, with the graph's names for its inputs, outputs and axes.

    `with_free_sizes` says whether the program was traced with dynamic shapes. The ONNX model has the graph's
    dynamic axes in either case.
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
            make_axes_dynamic(converted.model.graph, graph)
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


def make_axes_dynamic(onnx_graph: Any, graph: Graph) -> None:
    """Give an `onnxscript.ir.Graph` that was traced with static shapes the dynamic axes of `graph`, in place.

    The shapes of all intermediate values are cleared, since the ONNX optimizer would treat them as constants.
    """
    for node in onnx_graph:
        for value in node.outputs:
            value.shape = None
    signature = graph.signature()
    specs = signature["inputs"] | signature["outputs"]
    for value in [*onnx_graph.inputs, *onnx_graph.outputs]:
        value.shape = require("onnxscript").ir.Shape(specs[value.name]["shape"])


def serialize_program(program: ExportedProgram, extra_files: Mapping[str, str]) -> bytes:
    """Return the bytes of a .pt2 file with the program and `extra_files`, which maps file names to text."""
    buffer = io.BytesIO()
    with explaining_failure("the program cannot be saved", ".safetensors"):
        torch.export.save(program, buffer, extra_files=dict(extra_files))
    return buffer.getvalue()


@contextlib.contextmanager
def explaining_failure(failure: str, other_formats: str) -> Iterator[None]:
    """Silence torch's exporters, and re-raise any error as an InputError that starts with `failure`.

    The exporters print pages about their internals. The new message keeps only the cause and the line of the
    user's code, and suggests exporting to `other_formats`.
    """
    try:
        with silenced():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{failure}, so nothing was written: {failure_reason(error)}{failure_location(error)}\n"
            f"Change the model there, or export to {other_formats}"
        ) from None


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide all log messages, warnings and progress bars inside the block."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)


def failure_reason(error: BaseException) -> str:
    """Return a short reason why an export failed, from the first lines of the innermost exception.

    Two common errors of torch.export are reworded in plainer terms.
    """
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


def failure_location(error: BaseException) -> str:
    """Return a line for an error message with the innermost traceback frame that is in the model's code.

    Frames in torch and in this package are skipped. The result is empty if no other frame remains.
    """
    other_code = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<", contextlib.__file__)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(other_code)
    ]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
