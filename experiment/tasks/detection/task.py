"""What `labrig export` and `labrig predict --data` do for a detector.

`--help` imports this file, so it imports anything heavy only inside methods.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiment.inference.standalone import StandaloneTask
from experiment.task import Option

if TYPE_CHECKING:
    from experiment.inference.exported import ExportedFile
    from experiment.inference.exporter import Exportable
    from experiment.inference.opening import ModelSource
    from experiment.inference.request import Request

SHORT_SIDE = Option(
    "--image-short-side", metavar="N", help="resize by the shorter side (default: as in validation)"
)
EXPORT_OPTIONS = [
    SHORT_SIDE,
    Option("--int8", action="store_true", help="quantise the ONNX file on the validation data"),
]


class DetectorTask(StandaloneTask):
    """The part of the task `detection` that opens and exports models. TextDetection adds prediction."""

    title = "text detectors"

    def can_open_foreign_file(self, export: "ExportedFile") -> bool:
        from experiment.tasks.detection.paddle import is_paddle_detector

        return is_paddle_detector(export.session())

    def prepare_export(self, request: "Request", output: Path) -> "Exportable":
        from experiment.tasks.detection.exporting import prepare_export

        return prepare_export(request, output)

    def open_for_loader(self, source: "ModelSource") -> Callable[[Any], Any] | None:
        from experiment.tasks.detection.torch_detector import open_for_loader

        return open_for_loader(source)
