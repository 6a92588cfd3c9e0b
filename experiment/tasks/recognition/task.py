"""Text recognition's part in `predict` and `export`. `--help` imports this file, so it stays light."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from experiment.inference.marks import has_mark, is_general
from experiment.inference.tasks import Option, Task
from experiment.tasks.recognition import KEY

if TYPE_CHECKING:
    from experiment.config import ExperimentConfig
    from experiment.inference.request import Request
    from experiment.inference.trained import Trained

# An experiment that names any of these is a recogniser's, whoever wrote its other parts.
SIGNS = {"CTCRecognizer", "CTCRepresenter"}


class TextRecognition(Task):
    title = "text recognisers"
    reads_inputs = True
    formats = (".onnx",)
    options: ClassVar[Mapping[str, Sequence[Option]]] = {
        "predict": [Option("--dictionary", metavar="FILE", help="the characters of a PaddleOCR recogniser")]
    }

    def claims(self, request: "Request") -> bool:
        if not (file := request.exported):
            return bool(request.classes & SIGNS)
        if file.suffix != ".onnx":
            return False
        if has_mark(file, "labrig_"):
            return has_mark(file, KEY)
        from experiment.tasks.recognition.opening import is_paddle_file

        return is_paddle_file(file)

    def predict(self, request: "Request") -> None:
        from experiment.tasks.recognition.commands import predict

        predict(request)

    def export(self, request: "Request", output: Path) -> None:
        from experiment.tasks.recognition.export_command import export

        export(request, output)

    def open_export(self, config: "ExperimentConfig", weights: Path) -> Any:
        from experiment.tasks.recognition.torch_recognizer import OnnxAsModel

        return OnnxAsModel(weights) if weights.suffix == ".onnx" and not is_general(weights) else None

    def metadata(self, trained: "Trained") -> dict[str, Any]:
        from experiment.tasks.recognition.exported import facts_of
        from structure.joined import users_module

        return facts_of(users_module(trained.model))
