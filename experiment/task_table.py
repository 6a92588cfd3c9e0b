"""The tasks by name: the built-in ones from a table, and others from installed packages' entry points."""

import importlib
import sys
from typing import TYPE_CHECKING

from concern.errors import InputError, suggest
from experiment.task import Task

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# Each task's module and class. A detector predicts through the document reader, so its class is there.
BUILT_IN_TASKS = {
    "detection": ("experiment.tasks.documents.task", "TextDetection"),
    "recognition": ("experiment.tasks.recognition.task", "TextRecognition"),
    "classification": ("experiment.tasks.classification.task", "ImageClassification"),
    "language": ("experiment.tasks.language.task", "TextGeneration"),
    "chat": ("experiment.tasks.chat.task", "ChatCompletion"),
}
# These built-in components and their subclasses determine an experiment's task if its model, representer and
# measurer declare none. They have lower priority because a third-party task may train on the same data.
TASKS_OF_DATA_COMPONENTS = {
    "AugmentDetectionData": "detection",
    "MakeICDARData": "detection",
    "ClassFolders": "classification",
    "IdxImages": "classification",
    "TokenWindows": "language",
}


def built_in_task_classes() -> dict[str, type[Task]]:
    return {name: load_task_class(name) for name in BUILT_IN_TASKS}


def installed_tasks() -> dict[str, "EntryPoint"]:
    """Return the entry points of the tasks that installed packages offer, by name, without importing them.

    An entry point with the name of a built-in task is ignored.
    """
    # `labrig --help` imports this file, and must not import the package `concern.config`.
    from concern.config.entry_points import TASKS_GROUP, installed_entry_points

    points = installed_entry_points(TASKS_GROUP)
    return {name: point for name, point in points.items() if name not in BUILT_IN_TASKS}


def installed_task_classes() -> dict[str, type[Task]]:
    """Import and return the installed tasks' classes by name. A faulty task is left out, with a warning."""
    classes = {}
    for name in installed_tasks():
        try:
            classes[name] = load_task_class(name)
        except InputError as error:  # One broken package must not hide the other packages' tasks.
            print(f"warning: {error}", file=sys.stderr)
    return classes


def task_names() -> list[str]:
    """Return the names of the built-in and the installed tasks, without importing any."""
    return [*BUILT_IN_TASKS, *installed_tasks()]


def installed_name_of(task_class: type) -> str | None:
    """Return the name of the entry point that offers this task's class, or None. Nothing is imported."""
    for name, point in installed_tasks().items():
        if getattr(sys.modules.get(point.module), point.attr or "", None) is task_class:
            return name
    return None


def check_task_name(name: str) -> str:
    """Return the name if a built-in or an installed task has it, and otherwise raise ValueError."""
    if name not in BUILT_IN_TASKS and name not in installed_tasks():
        advice = suggest(name, task_names())
        raise ValueError(f"there is no task `{name}` and no such class in `package`; {advice}")
    return name


def load_task_class(name: str) -> type[Task]:
    """Import and return the class of the built-in or installed task that has this name."""
    if name in BUILT_IN_TASKS:
        module, class_name = BUILT_IN_TASKS[name]
        return getattr(importlib.import_module(module), class_name)
    try:
        point = installed_tasks()[check_task_name(name)]
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        task_class = point.load()
    except Exception as error:  # Another package's module may fail in any way.
        raise InputError(f"cannot import the installed task `{name}` from {point.value}: {error}") from None
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise InputError(
            f"the installed task `{name}` names {point.value}, which is no subclass of labrig.Task"
        )
    return task_class
