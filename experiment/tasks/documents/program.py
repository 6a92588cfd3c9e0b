"""A detector as a torch.export program, which computes what its ONNX file does."""

from pathlib import Path

import torch
from torch.export import Dim

from concern.errors import InputError
from experiment.inference.formats import write_graph
from experiment.inference.graph import Case, Graph
from experiment.inference.request import Request
from experiment.tasks.detection.exported import Graph as Maps
from experiment.tasks.detection.spec import metadata_for
from experiment.tasks.documents.export_command import load_detector
from structure.detection.model import STRIDE, SegDetectorModel

SHAPES = ((2, 3, 128, 192), (1, 3, 96, 160), (3, 3, 224, 64))  # the first is traced


def export_program(request: Request, output: Path) -> None:
    detector = load_detector(request)
    if not isinstance(model := detector.model, SegDetectorModel):
        raise InputError(
            f"only a SegDetectorModel exports to .pt2, not {type(model).__name__}; use .safetensors"
        )
    rng = torch.Generator().manual_seed(0)
    images = [torch.rand(shape, generator=rng) - 0.5 for shape in SHAPES]
    with torch.no_grad():
        cases = [
            Case({"image": one}, {"probability": model({"image": one}, training=False)}) for one in images
        ]
    axes = {0: "batch", 2: "height", 3: "width"}
    graph = Graph(
        Maps(model).eval(), cases, {"image": axes, "probability": axes}, metadata_for(detector.spec)
    )
    sides = {axis: STRIDE * Dim(f"{axes[axis]}_in_strides", min=2) for axis in (2, 3)}
    difference = write_graph(graph, output, ({0: Dim.DYNAMIC, **sides},))
    print(f"At two other input sizes, its maps are within {difference:.1g} of PyTorch's.")
