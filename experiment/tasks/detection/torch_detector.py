"""A detector that needs torch: from a checkpoint, a safetensors file or an experiment."""

import logging
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import shown
from concern.roles import Sample
from concern.seeding import generators_kept
from concern.tensors import to_device
from data.detection.collation import collate
from experiment.catalogue import is_experiment
from experiment.checkpoints.file import read_checkpoint
from experiment.checkpoints.loading import load_model
from experiment.config import ExperimentConfig
from experiment.distributed.devices import choose_device
from experiment.inference.loading import choose_checkpoint
from experiment.inference.marks import is_general
from experiment.model.db_calls import builder_call, output_call
from experiment.tasks.detection.detector import Detector
from experiment.tasks.detection.onnx_detector import OnnxFile
from experiment.tasks.detection.spec import (
    Changes,
    build_spec,
    differences,
    spec_in,
    spec_of,
    without_builder,
)
from structure.detection.inference import speed_up
from structure.detection.representer import unpadded

log = logging.getLogger("labrig")


class TorchDetector(Detector):
    """The model is as it was trained, and so fit to export, until `speed_up`."""

    def __init__(
        self, spec: dict[str, Any], weights: Path, trusted: bool, changes: Changes, device: str
    ) -> None:
        is_onnx = weights.suffix == ".onnx"
        self.device = choose_device("cpu" if is_onnx else device)
        self.model: Any
        with generators_kept():
            parts, self.spec = build_spec(
                without_builder(spec) if is_onnx else spec, changes, None if trusted else weights
            )
            if is_onnx:
                self.model = OnnxAsModel(own_export(weights))
            elif parts.structure.builder:
                self.model = builder_call(parts.structure.builder)(self.device).eval()
                load_model(self.model, read_checkpoint(weights), weights)
            else:
                raise InputError(f"{shown(weights)} does not say which model it is for")
        super().__init__(parts.processes, parts.structure.representer)
        self.represent = output_call(self.representer.represent, self.representer, parts.cmd)
        self.running, self.representing = threading.Lock(), threading.Lock()  # users' parts may keep state

    def speed_up(self) -> "TorchDetector":
        if isinstance(self.model, torch.nn.Module):
            speed_up(self.model)
        return self

    def batch_of(self, samples: list[Sample]) -> dict[str, Any]:
        return to_device(collate(samples), self.device)

    @torch.no_grad()
    def run(self, samples: list[Sample]) -> Any:
        batch = self.batch_of(samples)
        with self.running:
            pred = self.model(batch, training=False)
        with self.representing:
            return self.represent(batch, pred)

    @torch.no_grad()
    def map_of(self, sample: Sample) -> np.ndarray:
        batch = to_device(collate([sample]), self.device)
        with self.running:
            pred = self.model(batch, training=False)
        return unpadded(batch, self.representer.chosen_maps(pred))[0][0]


def open_with_torch(model: str, changes: Changes, device: str) -> TorchDetector:
    if is_experiment(model):
        return of_config(
            ExperimentConfig(model, changes.overrides, changes.shorthands), changes.short_side, device
        )
    path = absolute(model)
    if path.suffix == ".safetensors":
        spec = read_safetensors_spec(path)
    else:
        config_text = read_checkpoint(path, lazily=True).get("config")
        spec = spec_of(config_text) if config_text else None
    if spec is None:
        raise InputError(f"{shown(path)} holds weights alone; name its experiment file, and it with --resume")
    return TorchDetector(spec, path, False, changes, device)


def of_config(config: ExperimentConfig, short_side: Any, device: str) -> TorchDetector:
    spec, weights = spec_of(config.yaml()), choose_checkpoint(config, ("final",))
    detector = TorchDetector(spec, weights, True, Changes(short_side=short_side), device)
    if exported := exported_spec(weights, detector.model):
        warn_of_other_settings(weights, exported, detector.spec)
    return detector


def export_for_loaders(config: ExperimentConfig, weights: Path) -> "OnnxAsModel | None":
    is_own = weights.suffix == ".onnx" and not is_general(weights)
    model = OnnxAsModel(own_export(weights)) if is_own else None
    if exported := exported_spec(weights, model):
        _, used = build_spec(without_builder(spec_of(config.yaml())), Changes(), None)
        warn_of_other_settings(weights, exported, used)
    return model


def exported_spec(weights: Path, model: Any) -> dict[str, Any] | None:
    if isinstance(model, OnnxAsModel):
        return spec_in(model.file.metadata, weights)
    return read_safetensors_spec(weights) if weights.suffix == ".safetensors" else None


def warn_of_other_settings(weights: Path, exported: dict[str, Any], used: dict[str, Any]) -> None:
    """An experiment takes only the weights from an exported file."""
    if found := differences(exported, used):
        log.warning(
            f"the experiment's settings are used, but {shown(weights)} was exported with {'; '.join(found)}. "
            "For the file's own, name it in place of the experiment"
        )


class OnnxAsModel:
    """An ONNX file among an experiment's own processes and representer, which work on tensors."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file

    def __call__(self, batch: dict[str, Any], training: bool = False) -> torch.Tensor:
        images = batch["image"].numpy()
        if "unpadded" not in batch:
            return torch.from_numpy(self.file.maps(images))
        maps = np.zeros_like(images[:, :1])  # each is run alone, since padding would change its map
        for image, own, (rows, columns) in zip(images, maps, batch["unpadded"], strict=True):
            own[:, :rows, :columns] = self.file.maps(image[None, :, :rows, :columns])[0]
        return torch.from_numpy(maps)


def own_export(path: Path) -> OnnxFile:
    file = OnnxFile(path)
    if spec_in(file.metadata, path) is None:
        raise InputError(
            f"{shown(path)} is not labrig's export of a detector, so the experiment's settings "
            "do not suit it; name it in place of the experiment"
        )
    return file


def read_safetensors_spec(path: Path) -> dict[str, Any] | None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return spec_in(file.metadata(), path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {shown(path)}: {error}") from None
