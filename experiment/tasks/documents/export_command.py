"""`labrig export` for a text detector."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np

from concern.config.resolve import absolute
from concern.errors import InputError
from experiment.inference.loading import find_model
from experiment.inference.request import Request
from experiment.run.console import log
from experiment.tasks.detection.description import KEY, describe
from experiment.tasks.detection.exported import onnx_graph, write_onnx, write_safetensors
from experiment.tasks.detection.int8 import quantized
from experiment.tasks.detection.onnx_detector import OnnxFile
from experiment.tasks.detection.spec import metadata_for
from experiment.tasks.detection.torch_detector import OnnxAsModel, TorchDetector, of_config, open_with_torch
from experiment.tasks.documents.commands import changes_of
from experiment.tasks.documents.labelled import LabelledImages
from structure.detection.model import padded

CALIBRATION_IMAGES = 16
NOTABLE_COST = 0.01
RATES = ("precision", "recall", "fmeasure")
ALREADY_ONNX = "that model is already ONNX; export from its checkpoint"


def load_detector(request: Request) -> TorchDetector:
    if request.exported and request.exported.suffix == ".onnx":
        raise InputError(ALREADY_ONNX)
    if request.config:
        detector = of_config(request.config, request.arguments.image_short_side, "cpu")
    else:
        detector = open_with_torch(request.model, changes_of(request), "cpu")
    if isinstance(detector.model, OnnxAsModel):
        raise InputError(ALREADY_ONNX)
    return detector


def export(request: Request, output: Path) -> None:
    detector = load_detector(request)
    if output.suffix != ".onnx":
        write_safetensors(detector.model, detector.spec, output)
        return
    images = validation_images(request) if request.arguments.int8 else None
    graph, difference = onnx_graph(detector.model, output)
    print(f"At two other input sizes, its maps are within {difference:.1g} of PyTorch's.")
    if images:
        graph = in_int8(graph, detector, images, output)
    write_onnx(graph, metadata_of(detector), output)


def validation_images(request: Request) -> LabelledImages:
    config = request.config or find_model(absolute(request.model))[0]
    return LabelledImages(config, request.arguments.data)


def in_int8(graph: Any, detector: TorchDetector, images: LabelledImages, output: Path) -> Any:
    """Also prints the score before and after."""

    def model_input(index: int) -> np.ndarray:
        sample = images[index]
        prepared = detector.prepare(sample["image"], name=sample["filename"])
        return padded(detector.batch_of([prepared])["image"]).numpy()

    def score(label: str, graph: Any) -> float:
        exported = copy.copy(detector)
        exported.model = OnnxAsModel(OnnxFile(output, graph.SerializeToString()))
        scores = images.score(lambda image, name: exported.find([image], names=[name])[0], label)
        print(f"{label:9}" + "  ".join(f"{name} {scores[name]:.4f}" for name in RATES), flush=True)
        return scores["fmeasure"]

    chosen = np.linspace(0, len(images) - 1, min(len(images), CALIBRATION_IMAGES)).astype(int).tolist()
    print(f"Calibrating on {len(chosen)} images of `{images.name}`, and scoring all {len(images)}:")
    before = score("float32", graph)
    graph = quantized(graph, lambda: map(model_input, chosen))
    if (cost := before - score("int8", graph)) > NOTABLE_COST:
        log.warning(f"int8 costs this model {cost:.3f} of its F-measure; consider exporting without --int8")
    return graph


def metadata_of(detector: TorchDetector) -> dict[str, str]:
    description = describe(detector)
    if lacking := [f"`{name}`" for name, section in description.items() if section is None]:
        log.warning(
            f"{' and '.join(lacking)} in the file's `{KEY}` will be null, as plain settings cannot say "
            "what this experiment does there; that matters only to a program that runs it without labrig"
        )
    return metadata_for(detector.spec) | {KEY: json.dumps(description)}
