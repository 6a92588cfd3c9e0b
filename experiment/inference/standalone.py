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
    """A built-in task whose checkpoints and exported files can predict without their experiment.

    It loads its models itself, defines the graph to export, and runs its ONNX files without torch. This class
    is not part of the public interface.
    """

    @abstractmethod
    def can_open_foreign_file(self, export: "ExportedFile") -> bool:
        """Return whether an ONNX file that another tool wrote is a model of this task."""

    @abstractmethod
    def run_predict(self, request: "Request") -> None:
        """Run `labrig predict` on the request's inputs, and write the results."""

    @abstractmethod
    def prepare_export(self, request: "Request", output: Path) -> "Exportable":
        """Return what the exporter needs to write the model to `output`."""

    @abstractmethod
    def open_for_loader(self, source: "ModelSource") -> Callable[[Any], Any] | None:
        """Check the source's exported file against its experiment, before `labrig predict --data` runs it.

        For an ONNX file, return a function that maps a loader's batch to the model's prediction. For a
        safetensors file, return None, since its weights are loaded into the PyTorch model.
        """
