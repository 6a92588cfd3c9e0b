"""The built-in tasks whose checkpoints and exported files predict without their experiment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiment.task import Task

if TYPE_CHECKING:
    from experiment.inference.exported import ExportedFile
    from experiment.inference.exporter import Exportable
    from experiment.inference.opening import ModelSource
    from experiment.inference.request import Request


class StandaloneTask(Task, ABC):
    """A task that opens its models itself, and exports a graph with inputs and outputs of its own.

    Its ONNX files run without torch. This class is not part of the public interface.
    """

    @abstractmethod
    def can_open_foreign_file(self, export: "ExportedFile") -> bool:
        """Return whether an ONNX file that another tool wrote is a model of this task."""

    @abstractmethod
    def run_predict(self, request: "Request") -> None:
        """Do all of `labrig predict` for the request's inputs, the writing of the results included."""

    @abstractmethod
    def prepare_export(self, request: "Request", output: Path) -> "Exportable":
        """Return what the exporter needs to write the model to `output`."""

    @abstractmethod
    def open_for_loader(self, source: "ModelSource") -> Callable[[Any], Any] | None:
        """Prepare `labrig predict --data` for a source whose weights are an exported file.

        For an ONNX file, return a function from a batch to the model's prediction. Otherwise return None.
        """
