"""Time a plain eager forward pass of the ResNet-18 detector at 736 × 1280 against `predict`'s own pass."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.detector import train_detector
from benchmarks.harness import LABRIG, compare, on_one_core, scratch_project, seconds, timed
from concern.seeding import CPU
from experiment.inference.onnx_session import OnnxSession
from experiment.inference.opening import ModelSource
from experiment.tasks.detection.onnx_detector import probability_maps
from experiment.tasks.detection.planning import find_plan
from experiment.tasks.detection.torch_detector import load_detector_model
from structure.detection.inference import speed_up

IMAGE = np.random.default_rng(0).random((1, 3, 736, 1280), dtype=np.float32) - 0.5

Forward = Callable[[np.ndarray], np.ndarray]


def torch_forward(checkpoint: str, is_sped_up: bool = False) -> Forward:
    """Return a forward pass of the checkpoint's model: as it was trained, or as `predict` rewrites it."""
    source = ModelSource(checkpoint)
    model = load_detector_model(source, find_plan(source), CPU)
    if is_sped_up:
        speed_up(model)
    return torch.no_grad()(lambda image: model({"image": torch.from_numpy(image)}, False).numpy())


def onnx_forward(file: str) -> Forward:
    """Return a forward pass of a detector's ONNX file."""
    return partial(probability_maps, OnnxSession(Path(file)))


def measure(title: str, eager: Forward, forward: Forward, target: str) -> None:
    """Print the time of the eager pass over that of another, after checking that both give the same map."""
    if (difference := np.abs(forward(IMAGE) - eager(IMAGE)).max()) > 1e-4:
        raise SystemExit(f"the maps differ by {difference}")
    compare(f"eager over {title}", timed(lambda: eager(IMAGE)), timed(lambda: forward(IMAGE)), 5, target)


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        checkpoint = str(train_detector().checkpoint)
        seconds(LABRIG, "export", checkpoint)
        eager = torch_forward(checkpoint)
        measure("predict from a checkpoint", eager, torch_forward(checkpoint, is_sped_up=True), "")
        measure("predict from an ONNX file", eager, onnx_forward("model.onnx"), "≥ 1.7 for the faster")
