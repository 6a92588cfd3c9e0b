"""The public interface of a task: a kind of model, with its own way to predict from images, text and so on.

`labrig predict --help` imports this file and the file of each task, so these files import torch only inside
methods.
"""

from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from concern.errors import InputError

# For each input, `Task.predict` gives the values of its JSON line, or the reason why it is unreadable.
InputResult = Mapping[str, Any] | InputError


class Option:
    """A command-line flag that a task adds, given by its long name and the keywords of `add_argument`.

    A flag cannot be `required`, since the same command also runs the models of other tasks.
    """

    def __init__(self, name: str, **keywords: Any) -> None:
        """Declare a command-line flag such as `--prompt`, with the keywords of argparse's `add_argument`."""
        # The command line turns `_` into `-` in every flag before parsing.
        self.name = name.replace("_", "-")
        self.keywords: dict[str, Any] = keywords | {"required": False}


class TrainedModel(Protocol):
    """The trained model that a task is given."""

    @property
    def module(self) -> Any:
        """The user's module in eval mode. It has no weights if an ONNX file is run instead."""

    @property
    def device(self) -> Any:
        """The torch device that the model runs on."""

    def run(self, samples: Sequence[Any]) -> Any:
        """Collate the samples as validation does, and return the output for that batch.

        The output is the representer's post-processed result, or the model's prediction if the experiment has
        no representer.
        """


class Task:
    """A kind of model, with the behaviour of `labrig predict` and `labrig export` that is specific to it.

    An experiment names its task with the key `task`. A model's class can name it too, in the class attribute
    `labrig_task`. An installed package offers a task with an entry point in the group `labrig.tasks`. The
    constructor's arguments are the task's settings in the experiment file, as for any component.

    Attributes:
        title: The task's models in the plural, as in "--json is only for text detectors".
        input_name: Its inputs in the plural, as in "1 of 3 images could not be read".
        options: Its flags, under `predict` and `export`. Only the task of an entry point can add flags to the
            command line; any other task gets their defaults.
        input_option: The flag that passes an input explicitly. An error message suggests it if an input may
            have been mistaken for an override.
    """

    title: ClassVar[str] = "other models"
    input_name: ClassVar[str] = "inputs"
    options: ClassVar[Mapping[str, Sequence[Option]]] = {}
    input_option: ClassVar[Option | None] = None

    def predict(self, trained: TrainedModel, inputs: list[str], flags: Namespace) -> Iterable[InputResult]:
        """Yield a dict for each input, which labrig writes as a line of JSON. It may contain tensors.

        For an input that cannot be read, yield an `InputError`. labrig keeps the other results, and reports
        all such errors at the end. `labrig predict --data` does not call this method.

        Args:
            trained: The model.
            inputs: The command-line arguments that follow the model, except for overrides.
            flags: The values of the command's flags, under argparse's names for them.
        """
        raise InputError(f"the task {type(self).__name__} has no `predict`; name a loader with --data")

    def export_metadata(self, trained: TrainedModel, flags: Namespace) -> Mapping[str, Any]:
        """Return JSON-serialisable values to store in an exported file's metadata entry `labrig_model`."""
        return {}
