"""A trained model, with only those parts of its experiment that prediction and export need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from concern.errors import InputError
from concern.roles import Collator
from concern.seeding import CPU, seed_globals
from concern.tensors import to_device
from data.loading.collating import default_collate
from data.loading.loader import DataLoader, require_loader
from experiment.checkpoints.file import read_checkpoint
from experiment.inference.loading import choose_loader, load_weights
from experiment.inference.onnx_model import OnnxModel
from experiment.inference.opening import ModelSource
from experiment.inference.preparation import datasets_in
from experiment.model.db_calls import output_call
from experiment.model.forward import autocast
from experiment.model.modes import switch_to_eval_mode
from experiment.model.observers import stop_observers
from structure.joined import users_module


class LoadedModel:
    """An experiment's model with its trained weights. It is the `TrainedModel` that a task is given.

    If the weights are an ONNX file from `labrig export`, that file runs instead of the model, on the CPU.

    Args:
        source: An experiment, or a checkpoint in its run folder.
        device: Where the model runs.
        run_onnx: Computes the prediction for a batch, if a task has opened the ONNX file in its own way.
    """

    def __init__(
        self, source: ModelSource, device: torch.device = CPU, run_onnx: Callable[[Any], Any] | None = None
    ) -> None:
        """Prepare to run the model of `source` on `device`, or on the CPU if its weights are an ONNX file.

        `run_onnx` computes a batch's prediction, if the caller has already opened that file in its own way.
        """
        self.source = source
        self.config = source.config
        self.build = self.config.construction.build
        self.run_onnx = run_onnx or (OnnxModel(source.onnx) if source.onnx else None)
        self.device = CPU if self.run_onnx else device

    @cached_property
    def model(self) -> nn.Module:
        """The model in eval mode, by default with the weights that validation used, which may be an EMA."""
        checkpoint = None if self.run_onnx else read_checkpoint(self.source.weights)
        model = self.config.model_from(self.build(self.config.settings.structure.builder), self.device)
        if checkpoint is None:
            # The weights are in the ONNX file. On the meta device, the model fails instead of using untrained
            # ones.
            return switch_to_eval_mode(model.to("meta"))
        load_weights(model, checkpoint, self.source.weights, self.config)
        stop_observers(model)
        return switch_to_eval_mode(model)

    @property
    def module(self) -> nn.Module:
        """The user's module, without the wrapper that the builder may have added to compute the loss."""
        return users_module(self.model)

    @cached_property
    def representer(self) -> Any:
        """The experiment's representer, which postprocesses the model's prediction, or None."""
        return self.build(self.config.settings.structure.representer)

    def require_weights(self) -> None:
        """Raise InputError if the weights are in an ONNX file, with which no text can be generated."""
        if self.run_onnx:
            raise InputError("text is generated with the model itself; use its checkpoint, not an ONNX file")

    def input_reader(self) -> Callable[[str], Any] | None:
        """Return the user's method `read_input`, which turns a command-line input into a sample, or None.

        It is looked for on the representer, the module and the default loader's datasets, in that order.
        """
        parts: list[Any] = [self.representer, self.module]
        for part in parts:
            if hasattr(part, "read_input"):
                return part.read_input
        for dataset in datasets_in(choose_loader(self.config)):
            if hasattr(dataset.component, "read_input"):
                return self.build(dataset).read_input
        return None

    def loader(self, name: str | None = None) -> DataLoader:
        """Return the named loader, or the default one, set to give each sample once and in order."""
        loader = self.build(choose_loader(self.config, name))
        require_loader(loader, f"data_loaders.{name}" if name else "data_loaders")
        if not isinstance(loader, DataLoader):
            raise InputError("this needs samples; add a loader under `validation.data_loaders`")
        unset_keys: dict[str, Any] = dict.fromkeys(("weights", "sampler", "batch_sampler", "shuffle_buffer"))
        if not loader.splits_by_rank and loader.split_stream:
            # If workers read parts of an iterable dataset in parallel, its order would change.
            unset_keys["split_stream"] = None
        return replace(loader, shuffle=False, drop_last=False, **unset_keys)

    @cached_property
    def collate(self) -> Collator:
        """The default loader's collate function. The dataset is built only if it has its own `collate`."""
        loader = choose_loader(self.config)
        if loader and (collator := loader.arguments.get("collect_fn")):
            return self.build(collator)
        if any(hasattr(dataset.component, "collate") for dataset in datasets_in(loader)):
            return self.loader().collate
        return default_collate

    @torch.no_grad()
    def predict(self, batch: Any) -> Any:
        """Return the model's prediction for a batch that is on the device."""
        if self.run_onnx:
            return self.run_onnx(batch)
        return self.model(batch, training=False)

    @torch.no_grad()
    def run_batch(self, collated: Any, index: int = 0) -> tuple[Any, Any]:
        """Run the model and any representer on a collated batch, and return `(batch on device, output)`.

        It uses validation's precision, and the random seed that validation uses for the batch with this
        `index`.
        """
        batch = to_device(collated, self.device)
        # Building the model draws random numbers too, so it comes before the seeding.
        predict = self.run_onnx or partial(self.model, training=False)
        if run_model := getattr(self.representer, "run_model", None):
            self.require_weights()
            predict = partial(run_model, self.model, seed=self.config.seed)
        seed_globals(self.config.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.config.settings.precision):
            prediction = predict(batch)
        if not self.representer:
            return batch, prediction
        represent = output_call(self.representer.represent, self.representer, self.config.flags)
        return batch, represent(batch, prediction)

    def run(self, samples: Sequence[Any]) -> Any:
        """Collate the samples as validation does, and return the output for that batch."""
        return self.run_batch(self.collate(list(samples)))[1]
