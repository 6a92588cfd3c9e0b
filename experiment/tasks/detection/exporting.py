"""What the exporter needs to write a text detector."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.seeding import CPU
from experiment.inference.exporter import Exportable
from experiment.inference.graph import Example, Graph
from experiment.inference.loading import find_model
from experiment.inference.onnx_session import OnnxSession
from experiment.inference.opening import ModelSource
from experiment.inference.request import Request
from experiment.tasks.detection.description import DESCRIPTION_ENTRY, describe
from experiment.tasks.detection.detector import Detector
from experiment.tasks.detection.int8 import quantize
from experiment.tasks.detection.labelled import LabelledImages
from experiment.tasks.detection.onnx_deformable import ONNX_TRANSLATIONS, replace_deformable_convs
from experiment.tasks.detection.planning import find_plan
from experiment.tasks.detection.scoring import score_outlines
from experiment.tasks.detection.spec import DetectorPlan
from experiment.tasks.detection.torch_detector import (
    TorchDetector,
    load_detector_model,
    maps_for_batch,
    model_builder,
)
from structure.detection.inference import rewrite_for_onnx
from structure.detection.known_layers import has_only_known_layers
from structure.detection.model import STRIDE, pad_to_stride
from structure.joined import users_module

log = logging.getLogger("labrig")

IMAGE_SHAPES = ((2, 3, 128, 192), (1, 3, 96, 160), (3, 3, 224, 64))  # The first is traced.
# A .pt2 program refuses a side as short as STRIDE. ONNX Runtime accepts one, so ONNX is checked there too.
NARROW_SHAPE = (1, 3, STRIDE, 2 * STRIDE)
TOLERANCE = 1e-3
CALIBRATION_IMAGES = 16
MAX_F_MEASURE_LOSS = 0.01  # A warning is given if int8 lowers the F-measure by more than this.


def prepare_export(request: Request, output: Path) -> Exportable:
    """Load the request's text detector for the exporter, with metadata to predict without the experiment."""
    source, flags = request.source, request.flags
    is_onnx = output.suffix == ".onnx"
    if flags.int8 and not is_onnx:
        raise InputError(f"--int8 is for ONNX files, not `{output.name}`")
    if flags.data and not flags.int8:
        raise InputError("for text detectors, --data goes with --int8; nothing else needs examples")
    plan = find_plan(source, flags.image_short_side)
    model = load_detector_model(source, plan, CPU)
    entries = plan.metadata()
    if is_onnx:
        entries |= description_entry(TorchDetector(partial(model, training=False), plan, source))
    quantize_graph = None
    if flags.int8:
        config = source.config if source.is_experiment else find_model(source.weights, code=source.code)[0]
        quantize_graph = partial(quantize_and_score, source, plan, LabelledImages(config, flags.data), output)
    return Exportable(
        module=users_module(model),
        build_untrained=lambda: users_module(model_builder(source, plan)(CPU)),
        make_graph=partial(detector_graph, model, is_onnx),
        entries=entries,
        quantize=quantize_graph,
    )


def description_entry(detector: Detector) -> dict[str, str]:
    """Return the metadata entry that explains a detector's pre- and postprocessing to other programs.

    Warn of any section that cannot be described with plain settings.
    """
    description = describe(detector)
    if null_sections := [f"`{name}`" for name, section in description.items() if section is None]:
        log.warning(
            f"{' and '.join(null_sections)} in the file's `{DESCRIPTION_ENTRY}` will be null, as plain "
            "settings cannot say what this experiment does there; that matters only to a program that runs "
            "it without labrig"
        )
    return {DESCRIPTION_ENTRY: json.dumps(description)}


class ImageToMap(nn.Module):
    """An exportable wrapper from normalised images (batch, 3, H, W) to probability maps (batch, 1, H, W)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model({"image": image}, training=False)


@torch.no_grad()
def detector_graph(model: nn.Module, is_onnx: bool) -> Graph:
    """Return a detector's graph from `image` to `probability`, with a dynamic batch size, height and width.

    The height and the width must be multiples of STRIDE. For ONNX, a model made only of known layers is first
    rewritten into an equivalent form that exports and runs faster.
    """
    rng = torch.Generator().manual_seed(0)
    examples = []
    for shape in (*IMAGE_SHAPES, NARROW_SHAPE) if is_onnx else IMAGE_SHAPES:
        image = torch.rand(shape, generator=rng) - 0.5
        examples.append(Example({"image": image}, {"probability": predict_map(model, image)}))
    axes = {0: "batch", 2: "height", 3: "width"}
    is_rewritten = is_onnx and has_only_known_layers(model)
    if is_rewritten:
        model = rewrite_for_onnx(model)
        replace_deformable_convs(model)
    return Graph(
        ImageToMap(model).eval(),
        examples,
        {"image": axes, "probability": axes},
        f"At {len(examples) - 1} other input sizes",
        multiples={"height": STRIDE, "width": STRIDE},
        tolerance=TOLERANCE,
        onnx_translations=ONNX_TRANSLATIONS,
        has_no_size_logic=is_rewritten,
    )


def predict_map(model: nn.Module, image: Tensor) -> Tensor:
    """Return the model's probability maps for a batch of images, as the reference for checking an export.

    Raise InputError unless the model needs only `image`, and returns one (batch, 1, height, width) tensor.
    """
    refusal = (
        "a detector exports to .onnx or .pt2 only if it makes one map of the shape (batch, 1, height, "
        f"width) from the batch's `image` alone, which {type(users_module(model)).__name__} does not"
    )
    try:
        prediction = model({"image": image.clone()}, training=False)
    except KeyError as error:
        raise InputError(f"{refusal}: it reads {error} too; use .safetensors") from None
    if not isinstance(prediction, Tensor) or prediction.shape != image[:, :1].shape:
        raise InputError(f"{refusal}; use .safetensors")
    return prediction


def quantize_and_score(
    source: ModelSource, plan: DetectorPlan, images: LabelledImages, output: Path, proto: Any
) -> Any:
    """Quantise a detector's `onnx.ModelProto` to int8, and print its scores on `images` before and after.

    A few of the images are also used for calibration. `output` only names the file in error messages.
    """

    def detector_for(proto: Any) -> TorchDetector:
        """Return a detector that runs this ONNX model, with the plan's preprocessing and postprocessing."""
        return TorchDetector(
            partial(maps_for_batch, OnnxSession(output, proto.SerializeToString())), plan, source
        )

    def print_scores(label: str, detector: TorchDetector) -> float:
        """Score the detector on all images, print the scores after `label`, and return the F-measure."""
        truths, results = images.transcribe(
            lambda image, name: detector.find([image], names=[name])[0], label
        )
        scores = score_outlines(truths, results)
        columns = "  ".join(f"{name} {scores[name]:.4f}" for name in ("precision", "recall", "fmeasure"))
        print(f"{label:9}{columns}", flush=True)
        return scores["fmeasure"]

    float_detector = detector_for(proto)

    def graph_input(index: int) -> np.ndarray:
        """Return the image at `index` as a preprocessed, padded batch of one, for calibration."""
        sample = images[index]
        prepared = float_detector.prepare(sample["image"], name=sample["filename"])
        return pad_to_stride(float_detector.batch_of([prepared])["image"]).numpy()

    indices = np.linspace(0, len(images) - 1, min(len(images), CALIBRATION_IMAGES)).astype(int).tolist()
    print(f"Calibrating on {len(indices)} images of `{images.name}`, and scoring all {len(images)}:")
    float_score = print_scores("float32", float_detector)
    int8_proto = quantize(proto, lambda: map(graph_input, indices))
    cost = float_score - print_scores("int8", detector_for(int8_proto))
    if cost > MAX_F_MEASURE_LOSS:
        log.warning(f"int8 costs this model {cost:.3f} of its F-measure; consider exporting without --int8")
    return int8_proto
