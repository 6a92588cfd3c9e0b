"""A trained detector, from a checkpoint, an exported file or an experiment."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from concern.config.document import Overrides, Peek, load_document
from concern.config.mistakes import ConfigError
from concern.config.overrides import Override
from concern.config.plan import Construction
from concern.config.writing import as_yaml
from concern.errors import InputError
from concern.files import shown
from concern.seeding import generator
from concern.tensors import to_device
from data.dataset import run_processes
from data.detection.sample import collate
from experiment.catalogue import new_registry
from experiment.checkpoints.file import read_checkpoint
from experiment.checkpoints.loading import load_model
from experiment.detection.exported import OnnxModel, read_safetensors_spec
from experiment.detection.spec import Prediction, spec_of, with_short_side
from experiment.inference.loading import choose_checkpoint
from experiment.model.db_calls import builder_call, output_call
from experiment.recipe import Recipe
from structure.detection.inference import speed_up

Shorthands = Callable[[Peek], Iterable[Override]]


@dataclass
class Source:
    spec: dict[str, Any]
    weights: Path
    trusted: bool  # an experiment file may name code to import; a file of weights may not

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> "Source":
        return cls(spec_of(recipe.yaml()), choose_checkpoint(recipe, ("final",)), trusted=True)

    @classmethod
    def of_weights(cls, path: Path) -> "Source":
        if path.suffix == ".onnx":
            spec = OnnxModel(path).spec
        elif path.suffix == ".safetensors":
            spec = read_safetensors_spec(path)
        else:
            config = read_checkpoint(path, lazily=True).get("config")
            spec = spec_of(config) if config else None
        if spec is None:
            raise InputError(
                f"{shown(path)} holds weights alone; name its experiment file, and it with --resume"
            )
        return cls(spec, path, trusted=False)


class Detector:
    def __init__(
        self,
        source: Source,
        device: torch.device,
        overrides: Overrides = (),
        shorthands: Shorthands | None = None,
        short_side: Any = None,
    ) -> None:
        spec, self.device = copy.deepcopy(source.spec), device
        is_onnx = source.weights.suffix == ".onnx"
        if short_side is not None:
            spec["processes"] = with_short_side(spec["processes"], short_side)
        if not source.trusted:
            spec = {key: spec[key] for key in ("structure", "processes", "cmd") if key in spec}
        if is_onnx:
            spec["structure"] = {
                key: one for key, one in spec["structure"].items() if not key.startswith("builder")
            }
        self.parts = self.build(spec, source, overrides, shorthands)
        representer = self.representer = self.parts.structure.representer
        self.represent = output_call(representer.represent, representer, self.parts.cmd)
        self.model: Any
        if is_onnx:
            self.model, self.device = OnnxModel(source.weights), torch.device("cpu")
        elif self.parts.structure.builder:
            self.model = builder_call(self.parts.structure.builder)(device).eval()
            load_model(self.model, read_checkpoint(source.weights), source.weights)
        else:
            raise InputError(f"{shown(source.weights)} does not say which model it is for")

    def build(
        self, spec: dict[str, Any], source: Source, overrides: Overrides, shorthands: Shorthands | None
    ) -> Prediction:
        registry = new_registry()
        registry.builtins_only = not source.trusted
        try:
            document = load_document([spec], Prediction, registry, overrides, shorthands)
        except ConfigError as error:
            if source.trusted or all(one.origin.source.is_override for one in error.mistakes):
                raise
            raise InputError(
                f"{shown(source.weights)} needs more than labrig's built-in components "
                f"({error.mistakes[0].problem}); name its experiment file, and it with --resume"
            ) from None
        self.spec = yaml.safe_load(as_yaml(document.tree()))
        return Construction(lambda path: None, spec.get("cmd", {})).build(document.plan)

    def speed_up(self) -> None:
        """For prediction alone: the model is then no longer fit to export."""
        if isinstance(self.model, torch.nn.Module):
            speed_up(self.model)

    def prepare(self, image: np.ndarray, name: str) -> dict[str, Any]:
        """A batch of one BGR image, still on the host."""
        sample = {"image": image, "filename": name, "data_id": name, "lines": []}
        return collate([run_processes(self.parts.processes, sample, generator(0))])

    @torch.no_grad()
    def run(self, prepared: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        batch = to_device(prepared, self.device)
        return batch, self.model(batch, training=False)

    @torch.no_grad()
    def regions(self, batch: dict[str, Any], pred: Any) -> tuple[list[np.ndarray], list[float]]:
        """In the image's own coordinates, with their scores."""
        regions, scores = self.represent(batch, pred)
        return [np.asarray(one).round().astype(int) for one in regions[0]], list(map(float, scores[0]))
