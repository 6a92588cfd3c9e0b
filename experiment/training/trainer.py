"""The Trainer: what users subclass to change the step, and what hooks are handed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import InputError
from experiment.model.forward import LossCount, detached, scalar
from experiment.run.metrics import metric_name
from experiment.run.progress import Progress
from experiment.training.length import RunLength
from experiment.training.settings import TrainSettings
from experiment.training.updater import Updater


class Trainer:
    """Takes the steps. A subclass may replace `build_optimizers` and `train_step`, and add a `state_dict`.

    Subclasses and hooks may read `experiment`, `settings`, `model`, `optimizers`, `device`, `folder`, `step`,
    `epoch`, `total_steps`, `process_index` and `process_count`, and call `optimize`, `record` and `stop`.
    """

    # `attach` sets these. Any other name starts with `_`, so that it cannot clash with a subclass's own.
    experiment: Any  # the Experiment, whose module imports this one
    settings: TrainSettings
    model: nn.Module
    optimizers: dict[str, Optimizer]
    device: torch.device
    folder: Path
    _forward: Callable[[Any], Any]
    _loss_count: LossCount | None
    _progress: Progress
    _length: RunLength
    _updater: Updater

    def build_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name. A name leads the values logged for it; the usual single one has none."""
        return {"": self.settings.scheduler.create_optimizer(self.model)}

    def train_step(self, batches: list[Any]) -> None:
        """Take one step on `accumulate` batches, which are already on the device."""
        self.optimize(batches, self._forward, count=self._loss_count)

    def optimize(
        self,
        batches: list[Any],
        compute_loss: Callable[[Any], Any],
        optimizer: str = "",
        count: LossCount | None = None,
    ) -> None:
        """Update one optimizer, with the file's precision, clipping and logging.

        `compute_loss(batch)` returns what a model does, or just the loss. `count` is to that loss what a
        model's `loss_count` is to its own.
        """
        if optimizer not in self.optimizers or len(batches) != len(self._updater.batches):
            raise InputError(f"optimize() takes the step's batches and one of {list(self.optimizers)}")
        self._updater.update(
            optimizer, self.optimizers[optimizer], compute_loss, batches, self.step + 1, count
        )

    def record(self, name: str, value: Any) -> None:
        """Log the mean of a value over the steps until the next logging step."""
        self._updater.metrics.means.add(metric_name(name), detached(scalar(value)))

    def stop(self, reason: str) -> None:
        """Make this step the run's last."""
        self._progress.ended_by = str(reason)

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def total_steps(self) -> int | None:
        return self._length.steps

    @property
    def process_index(self) -> int:
        return self._updater.metrics.group.rank

    @property
    def process_count(self) -> int:
        return self._updater.metrics.group.size


def attach(
    trainer: Trainer,
    experiment: Any,
    model: nn.Module,
    folder: Path,
    progress: Progress,
    length: RunLength,
    updater: Updater,
) -> None:
    """Connect a Trainer to its run, and then have it build the optimizers.

    This is no constructor, since a subclass's constructor takes its arguments from the experiment file.
    """
    trainer.experiment, trainer.settings = experiment, experiment.train
    trainer.model, trainer.device, trainer.folder = model, updater.device, folder
    trainer._progress, trainer._length, trainer._updater = progress, length, updater
    trainer.settings.scheduler.whole_model = model
    trainer.optimizers = {}
    trainer.optimizers = trainer.build_optimizers()
    forward = torch.compile(trainer.model) if trainer.settings.compile else trainer.model
    trainer._forward = partial(forward, training=True)
    trainer._loss_count = getattr(trainer.model, "loss_count", None)
