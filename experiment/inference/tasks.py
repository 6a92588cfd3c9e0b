"""How a task adds its part to `labrig predict` and `labrig export`.

A package inside `experiment` names its tasks by module, as `TASKS = {"task": ["TextDetection"]}`.
That module is imported for `--help`, so it leaves torch to the methods that need it.
"""

import importlib
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from concern.errors import InputError
from experiment.inference.marks import is_general, refuse_program

if TYPE_CHECKING:
    from experiment.config import ExperimentConfig
    from experiment.inference.request import Request

BUILT_IN_TASKS = {
    "classification": ("experiment.tasks.classification.task", "Classification"),
    "detection": ("experiment.tasks.documents.task", "TextDetection"),
    "language": ("experiment.tasks.language.task", "Language"),
    "recognition": ("experiment.tasks.recognition.task", "TextRecognition"),
}


class Option:
    """A flag, given as to argparse's `add_argument`. Tasks may share one, and the first describes it."""

    def __init__(self, name: str, **how: Any) -> None:
        self.name, self.how = name, how
        self.key = name.removeprefix("--").replace("-", "_")
        self.default = how.get("default", False if how.get("action") == "store_true" else None)


class Task:
    """A kind of model. Whatever it does not replace is done as for any model."""

    title = "any model"  # as in "--json is for text detectors"
    options: ClassVar[Mapping[str, Sequence[Option]]] = {}  # by command
    reads_inputs = False  # it has `predict`, for natural inputs such as images
    writes_records = True  # that writes JSON Lines to --output
    input_option: Option | None = None  # for an input that would be taken for an override or a recipe
    formats: Sequence[str] = ()  # the suffixes that its own `export` writes
    takes_unknown_files = False  # it is given the exported files that no task claims, to open or refuse

    def claims(self, request: "Request") -> bool:
        """Whether the model is of this kind. Told from `request.classes` or `request.exported`."""
        return False

    def predict(self, request: "Request") -> None:
        """Predict from `request.inputs`, if the task `reads_inputs`. `--data` does not come here."""
        raise NotImplementedError

    def export(self, request: "Request", output: Path) -> None:
        """Write `output`, whose suffix is one of `formats`."""
        raise NotImplementedError

    def open_export(self, config: "ExperimentConfig", weights: Path) -> Any:
        """For `--data`: what computes in the model's place, if `weights` is an ONNX file of its own."""
        return None

    def metadata(self, trained: Any) -> dict[str, Any]:
        """What a file in any other format should tell of this `Trained` model, as values for JSON."""
        return {}


@cache
def all_tasks() -> list[Task]:
    return [getattr(importlib.import_module(module), name)() for module, name in BUILT_IN_TASKS.values()]


def add_task_options(parser: ArgumentParser, command: str) -> None:
    added = set()
    for task in all_tasks():
        group = parser.add_argument_group(f"for {task.title}")
        for option in task.options.get(command, ()):
            if option.name not in added:
                added.add(option.name)
                group.add_argument(option.name, **option.how)


def refuse_other_options(chosen: Task | None, command: str, arguments: Namespace) -> None:
    """A flag that was given for another task than the `chosen` one would do nothing."""
    own = {option.name for option in chosen.options.get(command, ())} if chosen else set()
    for task in all_tasks():
        for option in task.options.get(command, ()):
            if option.name not in own and getattr(arguments, option.key) != option.default:
                beside = " without --data" if command == "predict" and not chosen else ""
                fix = "name such a model first, or leave it out" if chosen else "leave it out"
                raise InputError(f"{option.name} is only for {task.title}{beside}; {fix}")


def task_for(request: "Request") -> Task:
    if request.weights and not (request.exported or request.config_text):
        raise InputError(
            f"{request.model} holds weights alone; name its experiment file, and it with --resume"
        )
    if request.exported:
        refuse_program(request.exported)
    claimed = (task for task in all_tasks() if task.claims(request))
    is_unknown = request.exported and not is_general(request.exported)
    willing = (task for task in all_tasks() if is_unknown and task.takes_unknown_files)
    return next(chain(claimed, willing), Task())
