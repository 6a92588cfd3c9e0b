"""`labrig export` for a text recogniser."""

from pathlib import Path

from concern.errors import InputError
from experiment.inference.request import Request
from experiment.tasks.recognition.commands import load_recognizer
from experiment.tasks.recognition.exported import write_onnx
from experiment.tasks.recognition.torch_recognizer import TorchRecognizer


def export(request: Request, output: Path) -> None:
    if request.arguments.data:
        raise InputError("a recogniser's ONNX file needs no examples; leave --data out")
    recognizer = load_recognizer(request, None, "cpu")
    if not isinstance(recognizer, TorchRecognizer):
        raise InputError("that model is already ONNX; export from its checkpoint")
    difference = write_onnx(recognizer.model, output)
    print(f"At three other widths, its log-probabilities are within {difference:.1g} of PyTorch's.")
    print(f"The file holds its alphabet of {len(recognizer.alphabet)} characters.")
