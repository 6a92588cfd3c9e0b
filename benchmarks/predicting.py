"""A plain eager forward pass of the ResNet-18 detector at 736 × 1280, over `predict`'s own.

`predict`'s time also has normalising the image.
"""

from pathlib import Path

import numpy as np
import torch

from benchmarks.detector import train_detector
from benchmarks.harness import LABRIG, compare, on_one_core, scratch_project, seconds, timed
from experiment.detection.detector import Detector, Source

CPU = torch.device("cpu")


def measure(title: str, weights: Path, plain: Detector, target: str) -> None:
    detector = Detector(Source.of_weights(weights), CPU)
    detector.speed_up()
    prepared = detector.prepare(
        np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8), "noise"
    )
    batch, maps = detector.run(prepared)
    with torch.no_grad():
        if (difference := (maps - plain.model(batch, training=False)).abs().max()) > 1e-4:
            raise SystemExit(f"the maps differ by {difference}")
        eager = timed(lambda: plain.model(batch, training=False))
        compare(f"eager over {title}", eager, timed(lambda: detector.run(prepared)), 5, target)


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        checkpoint = train_detector().checkpoint
        seconds(LABRIG, "export", str(checkpoint))
        eager = Detector(Source.of_weights(checkpoint), CPU)
        measure("predict from a checkpoint", checkpoint, eager, "")
        measure("predict from an ONNX file", Path("model.onnx"), eager, "≥ 1.7 for the faster")
