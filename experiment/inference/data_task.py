"""The built-in tasks that prepare the data themselves, for `labrig predict --data` and for an export."""

from abc import ABC, abstractmethod
from argparse import Namespace
from typing import Any, NamedTuple

from experiment.task import Task, TrainedModel


class FolderParts(NamedTuple):
    """What a task adds to an exported folder of transformers.

    Args:
        preprocessors: The tokenizer and processors to save.
        examples: For each example on which the folder is checked, the keywords to call the module with.
        generation: The entries of the generation config that give the run's answers.
    """

    preprocessors: list[Any]
    examples: list[dict[Any, Any]]
    generation: dict[str, Any]


class DataTask(Task, ABC):
    """A task whose model is one of transformers, but whose validation batches are not that model's inputs.

    This class is not part of the public interface.
    """

    @abstractmethod
    def open_data(self, trained: TrainedModel, name: str, flags: Namespace) -> Any:
        """Return the DataLoader for `--data`, which is a loader's name or a file's absolute path.

        The task may also replace the model's representer, to apply its flags.
        """

    @abstractmethod
    def folder_parts(self, trained: TrainedModel) -> FolderParts:
        """Return what an exported folder needs beside the weights."""
