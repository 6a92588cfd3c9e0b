"""A recogniser as an ONNX file, which takes lines of any width and carries its alphabet."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.errors import RunError
from concern.extras import require
from concern.files import atomically
from concern.imaging.lines import FRAME_WIDTH
from experiment.inference.formats import attempting
from experiment.inference.onnx_session import OnnxSession
from experiment.tasks.recognition import KEY
from experiment.tasks.recognition.onnx_recognizer import FORMAT

OPSET = 17
TOLERANCE = 1e-3  # in log-probabilities, which show a fault even where the blank is all but certain
NEVER = -20  # a class below this is as unlikely as any other there
PROBES = ((1, 2), (3, 37), (1, 300))  # lines and frames; none is the traced size


class Graph(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model.read(image)


def facts_of(model: Any) -> dict[str, Any]:
    return {"alphabet": model.alphabet, "height": model.height}


def write_onnx(model: Any, path: Path) -> float:
    """If the file agrees with the model at other widths. Returns the largest difference."""
    onnx, graph = require("onnx"), Graph(model).eval()
    proto = onnx.load_from_string(traced(graph, model.height))
    proto.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 1 + len(model.alphabet)
    onnx.helper.set_model_props(proto, {KEY: json.dumps({"format": FORMAT, **facts_of(model)})})
    content = proto.SerializeToString()
    difference = largest_difference(OnnxSession(path, content), graph, model.height)
    if not difference <= TOLERANCE:
        raise RunError(
            f"the exported model differs from the original by {difference:.2g}; nothing was written"
        )
    with atomically(path) as file:
        file.write(content)
    return difference


@torch.no_grad()
def traced(graph: Graph, height: int) -> bytes:
    buffer: Any = io.BytesIO()
    with attempting("the model cannot be put in ONNX's terms", ".safetensors"):
        torch.onnx.export(
            graph,
            (torch.zeros(2, 1, height, 16 * FRAME_WIDTH),),
            buffer,
            input_names=["image"],
            output_names=["log_probabilities"],
            dynamic_axes={"image": {0: "batch", 3: "width"}, "log_probabilities": {0: "batch", 1: "frames"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


@torch.no_grad()
def largest_difference(exported: OnnxSession, graph: Graph, height: int) -> float:
    rng, differences = torch.Generator().manual_seed(0), []
    for lines, frames in PROBES:
        image = torch.randn(lines, 1, height, frames * FRAME_WIDTH, generator=rng)
        found, wanted = exported.run(image.numpy()).clip(NEVER), graph(image).numpy().clip(NEVER)
        differences.append(np.abs(found - wanted).max() if found.shape == wanted.shape else np.inf)
    return float(np.max(differences))
