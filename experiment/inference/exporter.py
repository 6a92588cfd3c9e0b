"""Exporting a model of any task as ONNX, a torch.export program or safetensors."""

import json
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from concern.errors import InputError, RunError
from concern.extras import require
from concern.files import atomically
from concern.memory import without_collection
from concern.stdio import print_result
from concern.tensors import is_identical
from experiment.inference.checking import check_export
from experiment.inference.converting import (
    convert_to_onnx,
    explaining_failure,
    largest_sizes,
    operator_libraries,
    require_onnx_can_hold,
    serialize_program,
    trace_program,
)
from experiment.inference.exported import FACTS_ENTRY
from experiment.inference.graph import Graph
from experiment.inference.new_process import NewProcess, new_process
from experiment.inference.onnx_session import thread_count
from experiment.migrations.exports import FORMAT
from experiment.model.weights import first_few, load_state

log = logging.getLogger("labrig")


@dataclass
class Exportable:
    """A trained model, with everything that its task provides to the exporter.

    Args:
        module: The user's trained module, whose state dict a safetensors file holds.
        build_untrained: Builds a new copy of the module, to check that the state dict is enough to restore
            it.
        make_graph: Returns the graph to trace for an ONNX or a .pt2 file.
        facts: Values for the JSON object in the metadata entry `labrig_model`.
        entries: Further metadata entries. A .pt2 file has no entries, so it stores these together with
            `facts`.
        quantize: Returns a quantised copy of the `onnx.ModelProto`. It is called after the float model has
            been checked against the original.
        notes: Sentences to print after the summary of the graph's inputs and outputs.
    """

    module: nn.Module
    build_untrained: Callable[[], nn.Module]
    make_graph: Callable[[], Graph]
    facts: Mapping[str, Any] = field(default_factory=dict)
    entries: Mapping[str, str] = field(default_factory=dict)
    quantize: Callable[[Any], Any] | None = None
    notes: Sequence[str] = ()


def write_export(
    model: Exportable, task_name: str | None, path: Path, origin: Mapping[str, Any] | None = None
) -> None:
    """Export the model in the format of the file's suffix, writing it only if it matches the original."""
    facts = labrig_facts(task_name, origin)
    if path.suffix == ".safetensors":
        content = safetensors_content(model, facts)
    elif path.suffix == ".onnx":
        with new_process("onnxruntime") as process:
            content = onnx_content(model, facts, process)
    else:
        with new_process("torch", "torch.fx.experimental.symbolic_shapes") as process:
            content = program_content(model, facts, process)
    with atomically(path) as file:
        file.write(content)


def labrig_facts(task_name: str | None, origin: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the metadata that every export has. `origin` describes the checkpoint that it is made from."""
    return {"format": FORMAT, "task": task_name, "exported_from": origin}


def facts_as_json(facts: Mapping[str, Any], task_facts: Mapping[str, Any]) -> str:
    """Merge labrig's metadata and the task's into the JSON text of the entry `labrig_model`.

    Raise InputError if the task uses one of labrig's keys, or a value that is not JSON-serialisable.
    """
    if clashes := sorted(facts.keys() & task_facts.keys()):
        raise InputError(
            f"the task's metadata has the key `{clashes[0]}`, which labrig uses itself; rename it"
        )
    try:
        return json.dumps({**facts, **task_facts})
    except (TypeError, ValueError) as error:
        raise InputError(f"the task's metadata must be values for JSON: {error}") from None


def graph_facts(graph: Graph, limits: Mapping[str, int]) -> dict[str, Any]:
    """Return the metadata that describes a graph: its inputs, its outputs, its size limits and its `facts`.

    `limits` has the maximum size of each dynamic axis that has one.
    """
    return {**graph.signature(), "largest_sizes": limits, **graph.facts}


def onnx_content(model: Exportable, facts: Mapping[str, Any], process: NewProcess) -> bytes:
    """Export the model to ONNX, check it against the original, print a summary, and return the file's bytes.

    `facts` is labrig's part of the metadata. The check runs in `process`.
    """
    graph = model.make_graph()
    with without_collection():
        require_onnx_can_hold(graph)
        proto, limits, difference = checked_onnx(graph, process)
    entries = {FACTS_ENTRY: facts_as_json({**facts, **graph_facts(graph, limits)}, model.facts)}
    report(model, graph, limits, difference)
    if model.quantize:
        proto = model.quantize(proto)
    require("onnx").helper.set_model_props(proto, {**entries, **model.entries})
    return proto.SerializeToString()


def checked_onnx(graph: Graph, process: NewProcess) -> tuple[Any, dict[str, int], float]:
    """Convert a graph to ONNX, and check its outputs against the original model's.

    Return the `onnx.ModelProto`, the maximum size of each limited axis, and the largest difference between
    the outputs. The ONNX model is run in `process`.
    """

    def run_onnx(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        arrays = process.call("run", {name: tensor.numpy() for name, tensor in inputs.items()})
        return {name: torch.as_tensor(array) for name, array in arrays.items()}

    def convert_and_check(with_free_sizes: bool) -> tuple[Any, dict[str, int], float]:
        """Trace, convert and check the graph, with dynamic shapes if `with_free_sizes` and else static ones.

        Return the ONNX model, the maximum size of each limited axis, and the largest error in its outputs.
        """
        program = trace_program(graph, with_free_sizes)
        proto = convert_to_onnx(program, graph, with_free_sizes)
        with explaining_failure("ONNX Runtime cannot open the model", ".pt2 or .safetensors"):
            process.call("open_onnx", proto.SerializeToString(), thread_count())
        return proto, largest_sizes(program, graph), check_export(graph, run_onnx)

    if graph.has_no_size_logic:
        # A trace with static shapes is much faster. It fails the check if one of torch's layers, such as a
        # pooling layer, has baked in a size, and the model is then traced with dynamic shapes.
        with suppress(InputError, RunError):
            return convert_and_check(with_free_sizes=False)
    return convert_and_check(with_free_sizes=True)


def program_content(model: Exportable, facts: Mapping[str, Any], process: NewProcess) -> bytes:
    """Export the model with torch.export, check it, print a summary, and return the .pt2 file's bytes.

    `facts` is labrig's part of the metadata. The check runs in `process`.
    """
    graph = model.make_graph()
    with without_collection():
        program = trace_program(graph)
        limits = largest_sizes(program, graph)
        text = facts_as_json({**facts, **graph_facts(graph, limits)}, {**model.facts, **model.entries})
        content = serialize_program(program, {f"{FACTS_ENTRY}.json": text})
        libraries = operator_libraries(program)
        report(model, graph, limits, check_program(graph, content, libraries, process))
    for library in libraries:
        print_result(f"It has operators of {library}, so import that before `torch.export.load`.")
    return content


def check_program(graph: Graph, content: bytes, libraries: Sequence[str], process: NewProcess) -> float:
    """Load the bytes of a .pt2 file in `process`, and return its largest difference from the original model.

    The process imports only torch and the `libraries`, and runs the program on the graph's examples. Raise
    RunError if it fails or differs too much.
    """
    with explaining_failure("the program does not open without the experiment's code", ".safetensors"):
        process.call("open_program", content, libraries)

    def run_program(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        result = process.call("run", inputs)
        return result if isinstance(result, dict) else dict.fromkeys(graph.examples[0].outputs, result)

    return check_export(graph, run_program)


def report(model: Exportable, graph: Graph, limits: Mapping[str, int], difference: float) -> None:
    """Print an exported graph's inputs and outputs, and its largest `difference` from the original model.

    Also warn of the size `limits` of its dynamic axes, and name the values that tracing made constant.
    """
    for axis, limit in limits.items():
        log.warning(f"the exported model is right only while `{axis}` is at most {limit}")
    for name, frozen in graph.facts.get("frozen", {}).items():
        # A value in the model's metadata, such as a classifier's `classes`, is meant to be constant.
        if name not in model.facts:
            log.info(
                f"the model reads `{name}`, which is no tensor, so the file has the constant "
                f"{reprlib.repr(frozen['value'])} for it, which suits every sample of the loader"
            )
    for kind, specs in graph.signature().items():
        for name, spec in specs.items():
            print_result(
                f"{kind.removesuffix('s'):7}{name}: {spec['dtype']} ({', '.join(map(str, spec['shape']))})"
            )
    print_result(f"{graph.examples_in_words}, its outputs are within {difference:.1g} of the original's.")
    for note in model.notes:
        print_result(note)


def safetensors_content(model: Exportable, facts: Mapping[str, Any]) -> bytes:
    """Return the bytes of a safetensors file with the module's state dict and the metadata.

    Raise RunError if loading the file into a new module does not reproduce the trained one, as happens when
    training has changed a non-persistent buffer.
    """
    state = model.module.state_dict()
    if unfit_names := [
        name for name, value in state.items() if not isinstance(value, Tensor) or value.is_sparse
    ]:
        raise InputError(
            f"safetensors holds only dense tensors, unlike {first_few(unfit_names)}; export to .pt2"
        )
    # The format refuses tensors that share memory, so it is given copies.
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    entries = {"format": "pt", FACTS_ENTRY: facts_as_json(facts, model.facts), **model.entries}
    content = safetensors.torch.save(tensors, entries)
    fresh_module = model.build_untrained()
    load_state(fresh_module, safetensors.torch.load(content))
    restored = fresh_module.state_dict() | dict(fresh_module.named_buffers())
    expected = state | dict(model.module.named_buffers())
    if lost_names := [
        name for name, tensor in expected.items() if not is_identical(tensor, restored.get(name))
    ]:
        raise RunError(
            f"a model that loads these weights would differ in {first_few(lost_names)}, so nothing was "
            "written; make those buffers persistent, or export to .onnx or .pt2"
        )
    return content
