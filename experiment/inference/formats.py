"""Writing a Graph as ONNX or as a torch.export program, once the result has been seen to agree with it."""

import contextlib
import io
import json
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError, RunError
from concern.extras import require
from concern.files import atomically
from concern.tensors import bytes_in
from experiment.inference.graph import Graph
from experiment.inference.marks import FORMAT, KEY
from experiment.inference.onnx_model import open_onnx, run_onnx

log = logging.getLogger("labrig")

OPSET = 18
UNLIMITED = 2**24  # torch notes bounds of its own, such as the largest index
LARGEST_ONNX = 2**31 - 1  # protobuf's limit
TOLERANCE = 1e-3  # relative to a value, or to the typical one of its tensor

Run = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def write_graph(graph: Graph, path: Path, shapes: Any = None) -> float:
    """Returns the largest difference from the original. `shapes` is torch.export's `dynamic_shapes`."""
    is_onnx = path.suffix == ".onnx"
    if is_onnx:
        for library in ("onnx", "onnxruntime", "onnxscript"):
            require(library)
        if bytes_in([*graph.module.parameters(), *graph.module.buffers()]) > LARGEST_ONNX:
            raise InputError(
                "the weights pass ONNX's limit of 2 GiB for a file; export to .pt2 or .safetensors"
            )
    inputs = graph.cases[0].inputs
    blank = tuple(one.new_zeros(one.shape) for one in inputs.values())  # a .pt2 file would keep real ones
    free = tuple(dict.fromkeys(graph.axes[name], torch.export.Dim.DYNAMIC) or None for name in inputs)
    with attempting("torch.export cannot follow the model", ".safetensors"), torch.no_grad():
        program = torch.export.export(graph.module, blank, dynamic_shapes=shapes or free, strict=False)
    limits = limits_of(program, graph)
    facts = json.dumps({"format": FORMAT, **forms_of(graph), "largest_sizes": limits, **graph.facts})
    content, run = as_onnx(program, graph, facts) if is_onnx else as_program(program, graph, facts)
    difference = check(graph, run)
    for name, most in limits.items():
        log.warning(f"the exported model is right only while `{name}` is at most {most}")
    with atomically(path) as file:
        file.write(content)
    return difference


def limits_of(program: Any, graph: Graph) -> dict[str, int]:
    """Sizes past which the model's code takes another course. A program refuses them, but ONNX does not."""
    uppers = {str(symbol): sizes.upper for symbol, sizes in program.range_constraints.items()}
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return {
        label: int(upper)
        for name, own_name in zip(graph.cases[0].inputs, program.graph_signature.user_inputs, strict=True)
        for axis, label in graph.axes[name].items()
        if (upper := uppers.get(str(traced[own_name].shape[axis]), UNLIMITED)) < UNLIMITED
    }


def as_onnx(program: Any, graph: Graph, facts: str) -> tuple[bytes, Run]:
    inputs, outputs = graph.cases[0]
    with attempting("the model cannot be put in ONNX's terms", ".pt2 or .safetensors"):
        converted: Any = torch.onnx.export(
            program,
            (),
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        proto = converted.model_proto
        name_axes(proto, graph)
        for node in proto.graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of this machine
        require("onnx").helper.set_model_props(proto, {KEY: facts})
        content = proto.SerializeToString()
        runner = open_onnx(content)
    return content, lambda tensors: run_onnx(runner, tensors)


def name_axes(proto: Any, graph: Graph) -> None:
    """`batch` and `length`, in place of the exporter's `s0` and `s1`."""
    for value in [*proto.graph.input, *proto.graph.output]:
        for axis, name in graph.axes[value.name].items():
            if (size := value.type.tensor_type.shape.dim[axis]).dim_param:
                size.dim_param = name


def as_program(program: Any, graph: Graph, facts: str) -> tuple[bytes, Run]:
    buffer = io.BytesIO()
    with attempting("the program cannot be saved", ".safetensors"):
        torch.export.save(program, buffer, extra_files={f"{KEY}.json": facts})
        module = torch.export.load(io.BytesIO(buffer.getvalue())).module()

    @torch.no_grad()
    def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        result = module(*inputs.values())
        return result if isinstance(result, dict) else dict.fromkeys(graph.cases[0].outputs, result)

    return buffer.getvalue(), run


def forms_of(graph: Graph) -> dict[str, dict[str, dict[str, Any]]]:
    return {
        side: {
            name: {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": [graph.axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)],
            }
            for name, tensor in tensors.items()
        }
        for side, tensors in graph.cases[0]._asdict().items()
    }


@contextlib.contextmanager
def attempting(failure: str, other_formats: str) -> Iterator[None]:
    """torch's exporters print pages of their own workings. Keep the cause and the line of the user's code."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{failure}, so nothing was written: {explained(error)}\n"
            f"Change the model there, or export to {other_formats}"
        ) from None
    finally:
        logging.disable(disabled)


def explained(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = " ".join(lines[: 2 if lines[1:] and lines[1].startswith("-") else 1])[:400]
    if "data-dependent" in cause:
        cause = "its course depends on the values in a tensor, which a graph cannot (try torch.where)"
    elif "specialized" in cause or "Constraints violated" in cause:
        cause = f"it works for only one size of input, as when `len(x)` stands for `x.shape[0]` ({cause})"
    not_users = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<", contextlib.__file__)
    own = [frame for frame in frames if not frame.filename.startswith(not_users)]
    place = f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return (cause or type(error).__name__) + place


def check(graph: Graph, run: Run) -> float:
    largest = 0.0
    for inputs, expected in graph.cases:
        given = ", ".join(f"`{name}` of {tuple(tensor.shape)}" for name, tensor in inputs.items())
        try:
            found = run({name: tensor.clone() for name, tensor in inputs.items()})
        except Exception as error:  # the runtimes' errors have no common base
            raise RunError(f"the exported model fails on {given}, so nothing was written: {error}") from None
        for name, wanted in expected.items():
            if problem := disagreement(found[name], wanted):
                raise RunError(
                    f"on {given}, the exported model's `{name}` {problem}, so nothing was written. In eval "
                    "mode, the model may draw random numbers, keep state between calls, branch on a size, "
                    "or read a part of the batch that is no tensor"
                )
            gaps = (found[name].double() - wanted.double()).abs().nan_to_num(0, 0, 0)
            largest = max(largest, float(gaps.max()) if gaps.numel() else 0)
    return largest


def disagreement(found: Tensor, wanted: Tensor) -> str | None:
    if found.shape != wanted.shape:
        return f"has the shape {tuple(found.shape)} and the original's {tuple(wanted.shape)}"
    if not wanted.is_floating_point():
        return None if torch.equal(found, wanted) else "has other values than the original's"
    tolerance = max(TOLERANCE, 8 * torch.finfo(wanted.dtype).eps)
    found, wanted = found.double(), wanted.double()
    sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
    typical = float(sizes.median()) if len(sizes) else 0  # not the largest, which may be a mask's -1e9
    if torch.allclose(found, wanted, tolerance, tolerance * typical + 1e-6, equal_nan=True):
        return None
    return f"differs from the original's by up to {float((found - wanted).abs().max()):.2g}"
