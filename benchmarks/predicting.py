"""A plain eager forward pass of the ResNet-18 detector at 736 × 1280, over `predict`'s own."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.detector import train_detector
from benchmarks.harness import LABRIG, compare, on_one_core, scratch_project, seconds, timed
from experiment.tasks.detection.onnx_detector import OnnxFile
from experiment.tasks.detection.spec import Changes
from experiment.tasks.detection.torch_detector import TorchDetector, open_with_torch

IMAGE = np.random.default_rng(0).random((1, 3, 736, 1280), dtype=np.float32) - 0.5

Forward = Callable[[np.ndarray], np.ndarray]


def forward_of(detector: TorchDetector) -> Forward:
    return torch.no_grad()(lambda image: detector.model({"image": torch.from_numpy(image)}, False).numpy())


def measure(title: str, eager: Forward, forward: Forward, target: str) -> None:
    if (difference := np.abs(forward(IMAGE) - eager(IMAGE)).max()) > 1e-4:
        raise SystemExit(f"the maps differ by {difference}")
    compare(f"eager over {title}", timed(lambda: eager(IMAGE)), timed(lambda: forward(IMAGE)), 5, target)


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        checkpoint = str(train_detector().checkpoint)
        seconds(LABRIG, "export", checkpoint)
        plain, other = (open_with_torch(checkpoint, Changes(), "cpu") for _ in range(2))
        eager, exported = forward_of(plain), OnnxFile(Path("model.onnx")).maps
        measure("predict from a checkpoint", eager, forward_of(other.speed_up()), "")
        measure("predict from an ONNX file", eager, exported, "≥ 1.7 for the faster")
