"""Text detection's part in `predict` and `export`. `--help` imports this file, so it stays light."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from concern.errors import InputError
from experiment.inference.tasks import Option, Task
from experiment.tasks.documents.outputs import FORMATS

if TYPE_CHECKING:
    from experiment.config import ExperimentConfig
    from experiment.inference.request import Request

# An experiment that names any of these is a detector's, whoever wrote its other parts.
SIGNS = {
    "SegDetectorModel",
    "SegDetectorRepresenter",
    "QuadMeasurer",
    "AugmentDetectionData",
    "MakeICDARData",
}
SHORT_SIDE = Option(
    "--image-short-side", metavar="N", help="resize by the shorter side (default: as in validation)"
)


class TextDetection(Task):
    title = "text detectors"
    reads_inputs, writes_records = True, False
    formats = (".onnx", ".pt2", ".safetensors")
    takes_unknown_files = True
    options: ClassVar[Mapping[str, Sequence[Option]]] = {
        "predict": [
            Option("--recognizer", metavar="MODEL", help="also read each region's text with this model"),
            Option("--dictionary", metavar="FILE", help="the characters of a PaddleOCR recogniser"),
            Option("--no-turn", action="store_true", help="read each page as it is given, even upside down"),
            SHORT_SIDE,
            Option("--image-path", action="append", metavar="IMAGES", help="a file, a folder or a pattern"),
            Option("--result-dir", metavar="DIR", default="demo_results", help="(default: demo_results)"),
            Option(
                "--format",
                action="append",
                metavar="NAME,…",
                help=f"what to write, of {', '.join(FORMATS)} (default: rows)",
            ),
            Option("--json", action="store_true", help="the same as --format json"),
            Option("--visualize", action="store_true", help="also save each image with its regions drawn"),
            Option("--crops", action="store_true", help="also save each region, straightened"),
            Option("--dpi", type=int, metavar="N", help="for a PDF's pages (default: 300)"),
            Option("--no-rescale", action="store_true", help="always resize as in validation"),
            Option(
                "--orientation",
                choices=("upright", "stored"),
                default="upright",
                help="upright applies EXIF rotations",
            ),
        ],
        "export": [
            SHORT_SIDE,
            Option("--int8", action="store_true", help="quantise the ONNX file on the validation data"),
        ],
    }

    def claims(self, request: "Request") -> bool:
        return bool(request.classes & SIGNS)

    def predict(self, request: "Request") -> None:
        from experiment.tasks.documents.commands import predict

        predict(request)

    def open_export(self, config: "ExperimentConfig", weights: Path) -> Any:
        from experiment.tasks.detection.torch_detector import export_for_loaders

        return export_for_loaders(config, weights)

    def export(self, request: "Request", output: Path) -> None:
        from experiment.tasks.documents.export_command import export
        from experiment.tasks.documents.program import export_program

        if request.arguments.int8 and output.suffix != ".onnx":
            raise InputError(f"--int8 is for ONNX files, not `{output.name}`")
        if request.arguments.data and not request.arguments.int8:
            raise InputError("for text detectors, --data goes with --int8; nothing else needs examples")
        (export_program if output.suffix == ".pt2" else export)(request, output)
