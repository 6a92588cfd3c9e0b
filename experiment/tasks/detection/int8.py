"""Quantising a detector's ONNX graph to 8 bits."""

import copy
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from concern.extras import require
from experiment.inference.onnx_session import OnnxSession

# These operators can stay in 8 bits between two convolutions. The value is the number of leading inputs that
# are feature maps, or None if all inputs are.
BETWEEN_CONVOLUTIONS = {"Relu": 1, "MaxPool": 1, "Resize": 1, "Add": 2, "Concat": None}
MAX_QUANTIZED_WEIGHT = 64  # This is the limit under ONNX Runtime's `reduce_range`.


class CalibrationReader:
    """Hands the graph's inputs one by one to ONNX Runtime's calibrator."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.inputs = ({"image": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def quantize(graph: Any, images: Callable[[], Iterable[np.ndarray]]) -> Any:
    """Return a copy of an `onnx.ModelProto` whose convolutions run in 8 bits.

    `images` returns the calibration inputs, and is called twice: once for the activations' means, which
    correct the biases, and once for their ranges.
    """
    onnx, tools = require("onnx"), require("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder:
        original, simplified, result = (Path(folder, f"{name}.onnx") for name in ("a", "b", "c"))
        onnx.save(graph, original)
        tools.quant_pre_process(original, simplified, skip_symbolic_shape=True)
        graph = onnx.load(simplified)
        correct_biases(graph, images())
        onnx.save(graph, simplified)
        tools.quantize_static(
            simplified,
            result,
            CalibrationReader(images()),
            nodes_to_quantize=feature_nodes(graph.graph),
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
            per_channel=True,
            # Without VNNI, x86 sums pairs of products in 16 bits, which full 8-bit weights would overflow.
            reduce_range=True,
            # Average each range over the images, so that one outlier does not make the quantisation coarser.
            extra_options={"CalibMovingAverage": True},
        )
        return onnx.load(result)


def feature_nodes(graph: Any) -> list[str]:
    """Return the names of the ONNX nodes to quantise: convolutions, and simple operators on their outputs.

    Other arithmetic, such as the sampling positions of a deformable convolution, must stay in floating point.
    """
    features: set[str] = set()
    names = []
    for node in graph.node:
        kind = node.op_type
        joins_features = kind in BETWEEN_CONVOLUTIONS and features.issuperset(
            node.input[: BETWEEN_CONVOLUTIONS[kind]]
        )
        if kind == "Conv" or joins_features:
            features.update(node.output)
            names.append(node.name)
    return names


def correct_biases(model: Any, images: Iterable[np.ndarray]) -> None:
    """Adjust each convolution's bias in an ONNX model, in place, to cancel its mean quantisation error.

    This is the bias correction of Nagel et al., 2019. On blank paper the rounding errors do not average out,
    so without it all detected text areas would grow or shrink together. `images` are calibration inputs.
    """
    arrays = require("onnx").numpy_helper
    constants = {constant.name: constant for constant in model.graph.initializer}
    uses = Counter(name for node in model.graph.node for name in node.input)
    # These are the names (input, weight, bias) of each convolution whose weight and bias are not shared.
    layers = [
        node.input
        for node in model.graph.node
        if node.op_type == "Conv"
        and len(node.input) == 3
        and all(name in constants and uses[name] == 1 for name in node.input[1:])
    ]
    means = channel_means(model, sorted({source for source, _, _ in layers}), images)
    for source, weight_name, bias_name in layers:
        weight, bias = (arrays.to_array(constants[name]) for name in (weight_name, bias_name))
        step = np.maximum(np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / MAX_QUANTIZED_WEIGHT, 1e-30)
        error = ((weight / step).round() * step - weight).sum(axis=(2, 3))
        # The shape is (groups, input channels per group).
        groups = means[source].reshape(-1, weight.shape[1])
        shift = (error * groups.repeat(len(weight) // len(groups), axis=0)).sum(axis=1)
        constants[bias_name].CopyFrom(arrays.from_array((bias - shift).astype(np.float32), bias_name))


def channel_means(model: Any, tensors: list[str], images: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Run an ONNX model on the images, and return the per-channel mean of each activation in `tensors`."""
    if not tensors:
        return {}
    helper = require("onnx").helper
    probed_model = copy.deepcopy(model)
    for name in tensors:
        probed_model.graph.node.append(helper.make_node("GlobalAveragePool", [name], [f"{name}/mean"]))
        probed_model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}/mean"))
    session = OnnxSession(Path("the graph"), probed_model.SerializeToString())
    means_by_image = []
    for image in images:
        outputs = session.run({"image": image})
        means_by_image.append({name: outputs[f"{name}/mean"] for name in tensors})
    return {name: np.mean([means[name] for means in means_by_image], axis=0).ravel() for name in tensors}
