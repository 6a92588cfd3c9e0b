"""The task of text recognition.

`--help` imports this file, so it imports anything heavy only inside methods.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from concern.roles import Process
from experiment.inference.standalone import StandaloneTask
from experiment.task import Option

if TYPE_CHECKING:
    from experiment.inference.exported import ExportedFile
    from experiment.inference.exporter import Exportable
    from experiment.inference.opening import ModelSource
    from experiment.inference.request import Request

DICTIONARY = Option("--dictionary", metavar="FILE", help="the characters of a PaddleOCR recogniser")


@dataclass
class TextRecognition(StandaloneTask):
    """Reads the text of images that each show one line.

    Args:
        processes: The transforms for an 8-bit BGR line; by default the validation dataset's, without
            augmentation.
    """

    processes: Sequence[Process] | None = None

    title = "text recognisers"
    options: ClassVar[Mapping[str, Sequence[Option]]] = {"predict": [DICTIONARY]}

    def can_open_foreign_file(self, export: "ExportedFile") -> bool:
        from experiment.tasks.recognition.paddle import is_paddle_recognizer

        return is_paddle_recognizer(export.session(threads=1))

    def run_predict(self, request: "Request") -> None:
        from experiment.tasks.recognition.predicting import predict_lines

        predict_lines(request)

    def prepare_export(self, request: "Request", output: Path) -> "Exportable":
        from experiment.tasks.recognition.exporting import prepare_export

        return prepare_export(request, output)

    def open_for_loader(self, source: "ModelSource") -> Callable[[Any], Any] | None:
        from experiment.tasks.recognition.torch_recognizer import open_for_loader

        return open_for_loader(source)
