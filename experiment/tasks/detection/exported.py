"""Exported models: ONNX and safetensors files that carry their preprocessing and thresholds."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.errors import InputError, RunError
from concern.extras import require
from concern.files import atomically
from experiment.tasks.detection.onnx_detector import OnnxFile
from experiment.tasks.detection.spec import metadata_for
from structure.detection.inference import for_onnx
from structure.detection.model import SegDetectorModel

OPSET = 17
TOLERANCE = 1e-3
PROBE_SHAPES = ((1, 3, 96, 160), (2, 3, 224, 128))  # neither is the traced one


def write_safetensors(model: nn.Module, spec: dict[str, Any] | None, path: Path) -> None:
    from safetensors.torch import save

    # Copies, since the format refuses tensors that share memory.
    tensors = {name: one.cpu().clone().contiguous() for name, one in model.state_dict().items()}
    with atomically(path) as file:
        file.write(save(tensors, metadata_for(spec) if spec else None))


class Graph(nn.Module):
    """What the ONNX file computes: from normalised images, whose sides are multiples of 32, to their maps."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model.decoder(self.model.backbone(image), training=False)


def onnx_graph(model: nn.Module, path: Path) -> tuple[Any, float]:
    """The graph for that file, if it agrees with the model at other sizes, and the largest difference."""
    if not isinstance(model, SegDetectorModel):
        raise InputError(
            f"only a SegDetectorModel exports to ONNX, not {type(model).__name__}; use .safetensors"
        )
    onnx, original = require("onnx"), Graph(model).eval()
    buffer: Any = io.BytesIO()
    axes = {0: "batch", 2: "height", 3: "width"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["probability"]}
        names["dynamic_axes"] = {"image": axes, "probability": axes}
        graph, example = Graph(for_onnx(model)).eval(), torch.zeros(1, 3, 64, 64)
        torch.onnx.export(graph, (example,), buffer, opset_version=OPSET, dynamo=False, **names)
        exported, rng = OnnxFile(path, buffer.getvalue()), torch.Generator().manual_seed(0)
        probes = [torch.rand(shape, generator=rng) - 0.5 for shape in PROBE_SHAPES]
        differences = [np.abs(exported.maps(one.numpy()) - original(one).numpy()).max() for one in probes]
    if not (difference := float(np.max(differences))) <= TOLERANCE:
        raise RunError(
            f"the exported model differs from the original by {difference:.2g}; nothing was written"
        )
    return onnx.load_from_string(buffer.getvalue()), difference


def write_onnx(graph: Any, metadata: dict[str, str], path: Path) -> None:
    require("onnx").helper.set_model_props(graph, metadata)
    with atomically(path) as file:
        file.write(graph.SerializeToString())
