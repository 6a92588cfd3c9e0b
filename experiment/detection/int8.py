"""Quantising a detector's ONNX graph to 8 bits."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from concern.extras import require

# What may lie between two convolutions and stay in 8 bits, with how many of its inputs are features.
BETWEEN_CONVOLUTIONS = {"Relu": 1, "MaxPool": 1, "Resize": 1, "Add": 2, "Concat": None}


class Calibration:
    """The inputs, as ONNX Runtime's calibrator asks for them."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.feeds = ({"image": one} for one in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantized(graph: Any, images: Iterable[np.ndarray]) -> Any:
    """With each activation's range taken from `images`, which are inputs of the graph."""
    onnx, tools = require("onnx"), require("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder:
        original, simplified, result = (Path(folder, f"{name}.onnx") for name in ("a", "b", "c"))
        onnx.save(graph, original)
        tools.quant_pre_process(original, simplified, skip_symbolic_shape=True)
        tools.quantize_static(
            simplified,
            result,
            Calibration(images),
            nodes_to_quantize=feature_nodes(onnx.load(simplified).graph),
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which weights of all 8 bits would overflow.
            reduce_range=True,
            # The mean of the images' extremes, so that one odd image does not coarsen the steps for all.
            extra_options={"CalibMovingAverage": True},
        )
        return onnx.load(result)


def feature_nodes(graph: Any) -> list[str]:
    """The convolutions and what joins them. Other sums, such as a deformable layer's places, need floats."""
    features: set[str] = set()
    names = []
    for node in graph.node:
        kind = node.op_type
        joins = kind in BETWEEN_CONVOLUTIONS and features.issuperset(node.input[: BETWEEN_CONVOLUTIONS[kind]])
        if kind == "Conv" or joins:
            features.update(node.output)
            names.append(node.name)
    return names
