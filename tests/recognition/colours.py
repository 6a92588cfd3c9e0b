"""A script of two letters, and ONNX files in PaddleOCR's shapes that find and read it without any training.

A letter is a black square whose upper half is red or green, so a line cannot be read upside down.
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from concern.extras import LEFT_OUT_FOR_ONNX
from tests.support import command, write

COLOURS = {"é": (0, 0, 255), "字": (0, 255, 0)}
TEXTS = ["é", "字", "é字", "字é", "éé字", "字é字é", "字éé字字é字ééé字" * 3]
SIDE = 20


def line_of(text):
    line = np.zeros((SIDE, (2 * len(text) + 1) * SIDE, 3), np.uint8)
    for index, letter in enumerate(text):
        line[: SIDE // 2, (2 * index + 1) * SIDE : (2 * index + 2) * SIDE] = COLOURS[letter]
    return line


def write_recognizer(name, characters="é\n字", width="w", space_logit=0):
    """Its classes are the blank, the two letters and the space. A frame compares red with green."""
    weight = np.zeros((4, 3, 48, 8), np.float32)
    weight[1, 2, :22] = weight[2, 1, :22] = 0.2
    weight[1, 1, :22] = weight[2, 2, :22] = -0.2
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["z"], strides=[48, 8]),
        helper.make_node("Squeeze", ["z"], ["row"], axes=[2]),
        helper.make_node("Transpose", ["row"], ["frames"], perm=[0, 2, 1]),
        helper.make_node("Softmax", ["frames"], ["y"], axis=2),
    ]
    shapes = ["n", 3, "h", width], ["n", "frames", 4]
    return write_graph(name, nodes, weight, [6, 0, 0, space_logit], shapes, {"character": characters})


def write_detector(name):
    """It sees text wherever there is no blue."""
    nodes = [helper.make_node("Conv", ["x", "w", "b"], ["z"]), helper.make_node("Sigmoid", ["z"], ["y"])]
    weight, shapes = np.reshape([-40, 0, 0], (1, 3, 1, 1)), (["n", 3, "h", "w"], ["n", 1, "h", "w"])
    return write_graph(name, nodes, weight, [-20], shapes, {})


def write_graph(name, nodes, weight, bias, shapes, metadata):
    constants = [numpy_helper.from_array(np.float32(one), key) for key, one in (("w", weight), ("b", bias))]
    image, result = map(helper.make_tensor_value_info, "xy", [TensorProto.FLOAT] * 2, shapes)
    graph = helper.make_graph(nodes, "Model from PaddlePaddle.", [image], [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)
    helper.set_model_props(model, {key: value for key, value in metadata.items() if value})
    onnx.save(model, name)
    return name


SMALL_INSTALL = """
    import sys

    sys.modules.update(dict.fromkeys(sys.argv[1].split()))  # importing these now fails
    import labrig.cli

    for line in sys.argv[2:]:
        sys.argv = ["labrig", *line.split()]
        try:
            labrig.cli.main()
        except SystemExit as end:
            print("status", end.code)
"""


def without_torch(*lines):
    """Run the commands in one process that cannot import torch."""
    blocked = " ".join([*LEFT_OUT_FOR_ONNX, "onnx"])
    done = command(write("small.py", SMALL_INSTALL), blocked, *lines, program=[sys.executable])
    assert "Traceback" not in done.stderr
    return done
