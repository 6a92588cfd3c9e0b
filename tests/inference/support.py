import json
import shutil
from pathlib import Path

import cv2
import numpy as np

from experiment.inference.exporter import Exportable, write_export
from labrig.cli import run
from tests.support import ROOT, write


def labrig_(*words):
    """In this process, which has imported torch and its exporters already."""
    assert run(list(map(str, words)), None) == 0


def copy_stored_models():
    """Copy the stored exports, their experiments and their inputs into the working directory."""
    stored = ROOT / "tests/stored"
    shutil.copytree(stored / "exports", ".", dirs_exist_ok=True)
    shutil.copy(stored / "format_1/detector.yaml", ".")
    shutil.copy(stored / "format_1/detector/page.png", ".")
    shutil.copy(stored / "format_1/detector/checkpoint", "detector.checkpoint")


def export_graph(graph, file):
    """Give the exporter a graph that belongs to no experiment."""
    write_export(Exportable(graph.module, lambda: graph.module, lambda: graph), None, Path(file))


def records(file="predictions.jsonl"):
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]


def tiny_digits():
    """The `digits` recipe on 20 small images, of which digit.png is the first."""
    pixels = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
    for name, values in {"images": pixels, "labels": np.arange(20, dtype=np.uint8) % 10}.items():
        sizes = np.array(values.shape, ">u4").tobytes()
        Path(name).write_bytes(bytes([0, 0, 8, values.ndim]) + sizes + values.tobytes())
    cv2.imwrite("digit.png", pixels[0])
    text = """
        import: [digits]
        define: [{name: digits, base: digits, images: images, labels: labels, classes: [a, b, c, d, e, f, g, h, i, j]}]
        train: {epochs: 1, data_loader: {batch_size: 8}}
        validation: {visualize: false, data_loaders: {all: {dataset: ^digits, batch_size: 7}}}
    """  # noqa: E501
    return write("digits.yaml", text)


def tiny_language():
    write("text.txt", "to be or not to be " * 40)
    text = """
        import: [language]
        define: [{name: text, base: text, file: text.txt, length: 20}]
        structure: {builder: {model: {width: 8, layers: 1, heads: 2}}, visualizer: null}
        train: {steps: 2}
        validation: {visualize: false}
    """
    return write("language.yaml", text)
