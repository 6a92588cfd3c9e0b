"""Choosing a model's task, from the key `task`, its components' classes or an exported file's metadata."""

from contextlib import suppress
from typing import Any, NamedTuple

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path
from experiment.inference.data_task import DataTask
from experiment.inference.exported import ExportedFile
from experiment.inference.opening import ModelSource
from experiment.inference.standalone import StandaloneTask
from experiment.inference.stored_config import NeedsExperiment, StoredConfig
from experiment.task import Task
from experiment.task_table import BUILT_IN_TASKS, built_in_task_classes, installed_name_of, load_task_class


class ChosenTask(NamedTuple):
    """A task, with the name that an exported file records for it."""

    name: str
    task: Task


def choose_task(source: ModelSource) -> ChosenTask | None:
    """Return the task of a model, or None if nothing declares one.

    A checkpoint or an exported file can itself select only a built-in task that works without an experiment.
    For any other task, the checkpoint must be in its run folder, and that run's experiment decides.
    """
    if not source.is_experiment and (chosen := task_of_file(source)):
        return chosen
    config = source.config
    from experiment.inference.declarations import declared_task

    declaration = config.settings.task or declared_task(config)
    if declaration is None:
        return None
    if isinstance(declaration, str):
        return ChosenTask(declaration, load_task_class(declaration)())
    task = config.construction.build(declaration) if isinstance(declaration, Call) else declaration()
    if not isinstance(task, Task):
        raise InputError(f"`task` must be a labrig.Task, not a {type(task).__name__}")
    return ChosenTask(installed_name_of(type(task)) or name_of_class(type(task)), task)


def choose_data_task(source: ModelSource) -> DataTask | None:
    """Return the task that the key `task` or the builder's class declares, if it prepares the data itself.

    Unlike `choose_task`, this builds no model.
    """
    settings = source.config.settings
    is_declared = settings.task or hasattr(settings.structure.builder.component, "labrig_task")
    chosen = choose_task(source) if is_declared else None
    return chosen.task if chosen and isinstance(chosen.task, DataTask) else None


def name_of_class(task_class: type) -> str:
    """Return the name of the built-in task that a class is or extends, or else the class's `__name__`."""
    for name, built_in_class in built_in_task_classes().items():
        if issubclass(task_class, built_in_class):
            return name
    return task_class.__name__


def task_of_file(source: ModelSource) -> ChosenTask | None:
    """Return the task that can open a checkpoint or an exported file without its experiment, or None."""
    if source.export and source.export.facts:
        return standalone_task(source.export.task_name)
    if source.onnx:
        return task_of_foreign_file(source.onnx)
    return standalone_task(task_name_in_checkpoint(source.stored_config))


def standalone_task(name: Any) -> ChosenTask | None:
    """Return the built-in task of this name if it works without an experiment, and otherwise None."""
    if name not in BUILT_IN_TASKS:
        return None
    task = load_task_class(name)()
    return ChosenTask(name, task) if isinstance(task, StandaloneTask) else None


def task_of_foreign_file(export: ExportedFile) -> ChosenTask:
    """Return the built-in task that can run an ONNX file that labrig did not write, or raise InputError."""
    for name in BUILT_IN_TASKS:
        task = load_task_class(name)()
        if isinstance(task, StandaloneTask) and task.can_open_foreign_file(export):
            return ChosenTask(name, task)
    raise InputError(
        f"{display_path(export.path)} is neither labrig's export nor a PaddleOCR detector or recogniser: "
        f"{export.session().signature}, and does not say how to prepare its input. "
        "Name a file from `labrig export`, or one such as ch_PP-OCRv4_det_infer.onnx"
    )


def task_name_in_checkpoint(stored: StoredConfig) -> str | None:
    """Return the name of the task declared by the experiment stored in a checkpoint.

    The key `task` decides, or else the `labrig_task` of the model and the representer. The result is None if
    these two declare none or disagree. A user's class is not imported here, so it declares nothing.
    """
    try:
        declaration = stored.task_plan()
    except NeedsExperiment:
        return None
    if declaration is not None:
        return name_of_class(declaration.component) if isinstance(declaration, Call) else declaration  # type: ignore[arg-type]
    plans = []
    with suppress(NeedsExperiment):
        plans.append(stored.structure_plan("representer"))
    with suppress(NeedsExperiment):
        if builder := stored.structure_plan("builder"):
            plans.append(builder.arguments["model"])
    names = {getattr(plan.component, "labrig_task", None) for plan in plans if plan} - {None}
    return names.pop() if len(names) == 1 else None
