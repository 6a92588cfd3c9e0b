"""A trained model with the parts of its experiment that are asked for, and no others."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.config.plan import Call, calls_in
from concern.errors import InputError
from concern.files import shown
from concern.seeding import CPU, seed_globals
from concern.tensors import to_device
from data.loading.fetcher import default_collate
from data.loading.loader import DataLoader, require_loader
from experiment.checkpoints.file import read_checkpoint
from experiment.checkpoints.loading import load_model
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_checkpoint, choose_loaders
from experiment.inference.marks import refuse_program
from experiment.inference.onnx_model import OnnxModel
from experiment.inference.request import Request
from experiment.model.db_calls import output_call
from experiment.model.forward import autocast
from experiment.model.modes import hand_back
from experiment.run.folder import run_of
from structure.joined import users_module

log = logging.getLogger("labrig")


def find_trained(request: Request) -> tuple[ExperimentConfig, Path]:
    """The experiment, with the request's overrides, and its weights."""
    if request.config:
        return request.config, choose_checkpoint(request.config, ("final",))
    assert request.weights
    if request.exported or not (run := run_of(request.weights)):
        # An experiment names code to run, so it is never taken from inside a file of weights.
        raise InputError(
            f"{shown(request.weights)} needs the experiment that it came from; "
            "name its run folder or experiment file, and it with --resume"
        )
    return ExperimentConfig(run, request.overrides, request.shorthands), request.weights


class Trained:
    """`weights` may be an ONNX file of `labrig export`'s, which then computes in the model's place.

    `onnx` is that file, if a task has opened it in its own way.
    """

    def __init__(
        self, config: ExperimentConfig, weights: Path, device: torch.device = CPU, onnx: Any = None
    ) -> None:
        refuse_program(weights)
        self.config, self.weights = config, weights
        self.onnx = onnx or (OnnxModel(weights) if weights.suffix == ".onnx" else None)
        self.device = CPU if self.onnx else device
        self.build = config.construction.build

    @cached_property
    def model(self) -> nn.Module:
        """In eval mode, with the weights that were validated: the averaged ones, after EMA."""
        checkpoint = None if self.onnx else read_checkpoint(self.weights)
        model = self.config.model_from(self.build(self.config.settings.structure.builder), self.device)
        if checkpoint:
            load_model(model, checkpoint, self.weights)
        # An ONNX file has the weights. The model's methods must fail rather than use untrained ones.
        return hand_back(model.to("meta") if self.onnx else model)

    @cached_property
    def representer(self) -> Any:
        return self.build(self.config.settings.structure.representer)

    def part(self, name: str) -> Any:
        """An optional method or attribute of the representer, or else of the user's module."""
        return getattr(self.representer, name, None) or getattr(users_module(self.model), name, None)

    def loader_plan(self, name: str | None = None) -> Call | None:
        """The loader of that name, or else the first that `eval` scores, or else training's."""
        if section := choose_loaders(self.config, name, needed=name is not None):
            return next(iter(section.arguments["data_loaders"].values()))
        return self.config.settings.train.data_loader.call

    def loader(self, name: str | None = None) -> DataLoader:
        """It gives each sample once and in the dataset's order, however the file would draw them."""
        loader = self.build(self.loader_plan(name))
        require_loader(loader, f"data_loaders.{name}" if name else "data_loaders")
        if not isinstance(loader, DataLoader):
            raise InputError("this needs samples; add a loader under `validation.data_loaders`")
        unset: dict[str, Any] = dict.fromkeys(("weights", "sampler", "batch_sampler", "shuffle_buffer"))
        if not loader.splits_by_rank and loader.split_stream:
            unset["split_stream"] = None  # parts that workers read side by side would come in another order
        return replace(loader, shuffle=False, drop_last=False, **unset)

    def collate(self) -> Callable[[list[Any]], Any]:
        """The usual loader's way to make a batch. Its dataset is opened only if that is the dataset's own."""
        arguments = plan.arguments if (plan := self.loader_plan()) else {}
        if hasattr(getattr(arguments.get("dataset"), "component", None), "collate"):
            return self.loader().collate
        return self.build(arguments.get("collect_fn")) or default_collate

    def data_plans(self) -> Iterator[Call]:
        """What the usual loader is made of, outermost first, for a task to take settings from."""
        return calls_in(self.loader_plan())

    @torch.no_grad()
    def predict(self, batch: Any, index: int = 0) -> Any:
        """The model's prediction, computed as in validation's batch number `index`."""
        model = self.onnx or self.model
        seed_globals(self.config.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.config.settings.precision):
            return model(batch, training=False)

    @torch.no_grad()
    def run(self, collated: Any, index: int = 0) -> tuple[Any, Any]:
        """The batch on the device, and its output: the representer's, or else the model's."""
        batch = to_device(collated, self.device)
        pred = self.predict(batch, index)
        if not self.representer:
            return batch, pred
        represent = output_call(self.representer.represent, self.representer, self.config.flags)
        return batch, represent(batch, pred)
