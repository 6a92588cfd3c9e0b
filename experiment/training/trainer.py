"""The Trainer: what users subclass to change the step, and what hooks are handed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import InputError
from experiment.model.forward import LossCount, detached, scalar
from experiment.optim.joint import JointOptimizer
from experiment.run.metrics import metric_name
from experiment.run.progress import Progress
from experiment.training.compiling import compiled
from experiment.training.length import RunLength
from experiment.training.settings import TrainSettings
from experiment.training.updater import Updater
from structure.joined import users_module


class Trainer:
    """Takes the steps. A subclass may replace `build_optimizers` and `train_step`, and add a `state_dict`.

    Subclasses and hooks may read `experiment`, `settings`, `model`, `module`, `optimizers`, `device`,
    `folder`, `step`, `epoch`, `total_steps`, `process_index` and `process_count`, and call `optimize`,
    `record` and `stop`.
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
    _joint: dict[tuple[Optimizer, ...], Any]

    def build_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name. A name leads the values logged for it; the usual single one has none."""
        return self.settings.scheduler.create_optimizers(self.model)

    def train_step(self, batches: list[Any]) -> None:
        """Take one step on `accumulate` batches, which are already on the device."""
        self.optimize(batches, self._forward, count=self._loss_count)

    def optimize(
        self,
        batches: list[Any],
        compute_loss: Callable[[Any], Any],
        optimizer: str | Sequence[str] = "",
        count: LossCount | None = None,
    ) -> None:
        """Take one update, with the file's precision, clipping and logging.

        `optimizer` is a name, or a list of those that share the update. Without one it is the run's only
        optimizer, or all that the file describes.

        `compute_loss(batch)` returns what a model does, or just the loss. `count` is to that loss what a
        model's `loss_count` is to its own.
        """
        if len(batches) != len(self._updater.batches):
            raise InputError(f"optimize() takes the step's batches and one of {list(self.optimizers)}")
        if not optimizer and len(self.optimizers) == 1:
            name, (chosen,) = "", self.optimizers.values()
        else:
            name, chosen = self._choose(optimizer)
        self._updater.update(name, chosen, compute_loss, batches, self.step + 1, count)

    def _choose(self, wanted: str | Sequence[str]) -> tuple[str, Any]:
        """The name that leads the update's values in the log, and what takes the update."""
        if wanted:
            names = [wanted] if isinstance(wanted, str) else list(wanted)
        else:
            names = [one for one in ("", *self.settings.scheduler.made_for_parts) if one in self.optimizers]
        if not names or not self.optimizers.keys() >= set(names):
            raise InputError(
                f"optimize() takes the step's batches and one of {list(self.optimizers)}, or a list of "
                "them; name it in your Trainer's `train_step`"
            )
        label = "+".join(filter(None, names)) if wanted else ""
        chosen = tuple(self.optimizers[name] for name in names)
        if len(chosen) == 1:
            return label, chosen[0]
        if chosen not in self._joint:  # several processes keep their buckets for each
            self._joint[chosen] = JointOptimizer({name: self.optimizers[name] for name in names})
        return label, self._joint[chosen]

    def record(self, name: str, value: Any) -> None:
        """Log the mean of a value over the steps until the next logging step."""
        self._updater.metrics.means.add(metric_name(name), detached(scalar(value)))

    def stop(self, reason: str) -> None:
        """Make this step the run's last."""
        self._progress.ended_by = str(reason)

    @cached_property
    def module(self) -> nn.Module:
        """The user's own, without the loss that the builder joined to it. A subclass may reuse the name."""
        return users_module(self.model)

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
    trainer.optimizers, trainer._joint = {}, {}
    trainer.optimizers = trainer.build_optimizers()
    built: Any = trainer.optimizers
    if not (isinstance(built, dict) and built):
        raise InputError(
            f"{type(trainer).__name__}.build_optimizers() must return a dict of optimizers by name, "
            'such as {"main": optimizer}'
        )
    trainer.settings.scheduler.require_parts_among(built)
    if len(built) > 1 and type(trainer).train_step is Trainer.train_step:
        trainer._choose("")  # if they cannot share the usual step, say so before the run starts
    forward = compiled(model, trainer.settings.compile, trainer.device)
    trainer._forward = partial(forward, training=True)
    trainer._loss_count = getattr(trainer.model, "loss_count", None)
