"""`labrig predict` and `labrig export` for a text detector."""

from pathlib import Path

import torch

from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from concern.files import shown
from experiment.detection.detector import Detector, Source
from experiment.detection.exported import write_onnx, write_safetensors
from experiment.detection.predicting import find_images, predict_files
from experiment.distributed.devices import choose_device
from experiment.inference.request import Request


def load_detector(request: Request, device: str) -> Detector:
    short_side = request.arguments.image_short_side
    if request.recipe:
        return Detector(Source.of_recipe(request.recipe), choose_device(device), short_side=short_side)
    source = Source.of_weights(absolute(request.model))
    return Detector(source, choose_device(device), request.overrides, request.shorthands, short_side)


def predict(request: Request) -> None:
    arguments = request.arguments
    if not (places := request.inputs + (arguments.image_path or [])):
        raise InputError("name a checkpoint or an experiment, and then an image, a folder or a pattern")
    images, folder = find_images(places), absolute(arguments.result_dir)
    detector = load_detector(request, arguments.device)
    detector.speed_up()
    failures = predict_files(
        detector, images, folder, arguments.json, arguments.visualize, arguments.orientation
    )
    if len(failures) < len(images):
        print(
            f"Wrote the results of {len(images) - len(failures)} of {len(images)} images to {shown(folder)}"
        )
    raise_together(f"{len(failures)} images could not be read:", failures)


def export(request: Request, output: Path) -> None:
    detector = load_detector(request, "cpu")
    if not isinstance(detector.model, torch.nn.Module):
        raise InputError("that model is already ONNX; export from its checkpoint")
    if output.suffix == ".onnx":
        difference = write_onnx(detector.model, detector.spec, output)
        print(f"At two other input sizes, its maps are within {difference:.1g} of PyTorch's.")
    else:
        write_safetensors(detector.model, detector.spec, output)
