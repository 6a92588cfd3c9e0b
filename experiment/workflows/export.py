"""`labrig export`: finding the model's task, and handing the model to the exporter."""

import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import display_path
from concern.seeding import CPU
from experiment.checkpoints.file import read_checkpoint
from experiment.inference.batch_graph import graph_from_batches
from experiment.inference.choosing import choose_data_task, choose_task, task_of_file
from experiment.inference.data_task import DataTask
from experiment.inference.examples import batch_of_each_sample, example_batches
from experiment.inference.exporter import Exportable, facts_as_json, labrig_facts, write_export
from experiment.inference.frozen import require_constant
from experiment.inference.graph import FreeAxes, Graph
from experiment.inference.merging import Merge
from experiment.inference.new_process import new_process
from experiment.inference.opening import ModelSource
from experiment.inference.pretrained import write_pretrained
from experiment.inference.request import Request
from experiment.inference.standalone import StandaloneTask
from experiment.inference.task_flags import flags_for_task
from experiment.inference.trained import LoadedModel
from experiment.run.folder import run_of
from experiment.task import Task
from experiment.workflows.context import in_run_directory, locating_errors
from experiment.workflows.run_data import read_manifest
from experiment.workflows.score_record import describe_checkpoint
from structure.builder import Builder
from structure.generation_settings import generation_settings_moved
from structure.joined import users_module
from structure.keywords import Keywords

log = logging.getLogger("labrig")


def export_file(request: Request, output: Path) -> None:
    """Write the request's model as ONNX, a torch.export program or safetensors, by the output's suffix."""
    source = request.source
    task_name, task = choose_task(source) or (None, Task())
    flags = flags_for_task(task, "export", request.flags)
    if isinstance(task, DataTask) and output.suffix != ".safetensors":
        raise InputError(
            f"{task.title} are exported as a folder; give --output a name without `{output.suffix}`"
        )
    if isinstance(task, StandaloneTask):
        model = task.prepare_export(replace(request, flags=flags), output)
        write_export(model, task_name, output, announce_origin(source))
        return
    with in_run_directory(source.config), locating_errors(source.config):
        model = prepare_general_export(LoadedModel(source), task, flags)
        write_export(model, task_name, output, announce_origin(source))


def export_folder(request: Request, output: Path) -> None:
    """Write the request's model as a folder in the format of transformers or peft."""
    source = request.source
    with (
        new_process("transformers.modeling_utils", "peft") as process,
        in_run_directory(source.config),
        locating_errors(source.config),
    ):
        task_name, task = choose_task(source) or (None, Task())
        flags = flags_for_task(task, "export", request.flags)
        trained = LoadedModel(source)
        facts = facts_as_json(
            labrig_facts(task_name, announce_origin(source)), task.export_metadata(trained, flags)
        )
        manifest = read_manifest(run_of(source.weights))
        classes = manifest.classes if manifest else []
        task_parts = task.folder_parts(trained) if isinstance(task, DataTask) else None
        merge = Merge(flags.dtype) if flags.merge else None
        with generation_settings_moved(trained.module):
            write_pretrained(trained, output, flags.data, facts, classes, process, task_parts, merge)


def announce_origin(source: ModelSource) -> dict[str, Any]:
    """Log which weights are exported, and return `exported_from`. That holds no path of this machine."""
    path, run = source.weights, run_of(source.weights)
    facts = describe_checkpoint({} if source.export else read_checkpoint(path, lazily=True), path)
    log.info(
        f"exporting {display_path(path)}" + ("" if facts["step"] is None else f", of step {facts['step']}")
    )
    return {"run": "/".join(run.resolve().parts[-2:]) if run else None, **facts, "checkpoint": path.name}


def prepare_general_export(trained: LoadedModel, task: Task, flags: Namespace) -> Exportable:
    """Return what the exporter needs for a model whose task does not define its own graph.

    The graph's inputs and dynamic axes are found by running the model on a loader's batches.
    """
    config = trained.config
    facts = task.export_metadata(trained, flags)

    def make_graph() -> Graph:
        loader = trained.loader(flags.data)
        batches = example_batches(loader, config.seed)
        graph = graph_from_batches(trained.model, batches, declared_axes(trained, batches[0][0]))
        # A value in the model's metadata, such as a classifier's `classes`, is meant to be constant.
        if frozen := {name: entry for name, entry in graph.facts["frozen"].items() if name not in facts}:
            require_constant(trained.model, batches[0][0], frozen, batch_of_each_sample(loader, config.seed))
        return graph

    notes = []
    if trained.representer:
        notes.append(f"They are the model's own: {type(trained.representer).__name__} is not in the file.")
    return Exportable(
        module=trained.module,
        build_untrained=lambda: users_module(config.build_model_alone(CPU)),
        make_graph=make_graph,
        facts=facts,
        notes=notes,
    )


def declared_axes(trained: LoadedModel, batch: Any) -> FreeAxes:
    """Return the axes to export as dynamic even if their size is the same in all example batches.

    The user declares them in the module's attribute `free_axes`. For a model that is called with keyword
    arguments, as in transformers, the default is the sequence length of `input_ids`.
    """
    if free_axes := getattr(trained.module, "free_axes", None):
        return free_axes
    if isinstance(trained.model, Keywords) and "input_ids" in batch and batch["input_ids"].ndim == 2:
        return {"input_ids": {1: "length"}}  # Masks of the same length become dynamic too.
    return {}


def opens_alone(source: ModelSource) -> bool:
    """Return whether the model is a file that opens without its experiment."""
    return not source.is_experiment and bool(source.export or task_of_file(source))


def is_folder_model(source: ModelSource) -> bool:
    """Return whether the model is a chat model or has `call: keywords`, and so is exported as a folder."""
    if opens_alone(source):  # It is never such a model, so its run's code must not be imported.
        return False
    if choose_data_task(source):
        return True
    builder = source.config.settings.structure.builder
    is_builder = isinstance(builder.component, type) and issubclass(builder.component, Builder)
    return is_builder and builder.arguments.get("call") == "keywords"
