"""`labrig export` for a text detector."""

from pathlib import Path

from concern.errors import InputError
from experiment.detection.commands import changes_of
from experiment.detection.exported import write_onnx, write_safetensors
from experiment.detection.torch_detector import OnnxAsModel, TorchDetector, of_recipe, open_with_torch
from experiment.inference.request import Request

ALREADY_ONNX = "that model is already ONNX; export from its checkpoint"


def load_detector(request: Request) -> TorchDetector:
    if request.exported and request.exported.suffix == ".onnx":
        raise InputError(ALREADY_ONNX)
    if request.recipe:
        detector = of_recipe(request.recipe, request.arguments.image_short_side, "cpu")
    else:
        detector = open_with_torch(request.model, changes_of(request), "cpu")
    if isinstance(detector.model, OnnxAsModel):
        raise InputError(ALREADY_ONNX)
    return detector


def export(request: Request, output: Path) -> None:
    detector = load_detector(request)
    if output.suffix == ".onnx":
        difference = write_onnx(detector.model, detector.spec, output)
        print(f"At two other input sizes, its maps are within {difference:.1g} of PyTorch's.")
    else:
        write_safetensors(detector.model, detector.spec, output)
