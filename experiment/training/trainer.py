"""The Trainer, which users subclass to change the training step, and which hooks receive as an argument."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import InputError
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import LossCount, detached, mean_as_scalar
from experiment.optim.joint import JointOptimizer
from experiment.run.metrics import metric_name
from experiment.run.progress import Progress
from experiment.training.compiling import CompiledModel
from experiment.training.length import RunLength
from experiment.training.settings import TrainSettings
from experiment.training.step_weighting import StepWeighting
from experiment.training.updater import Updater
from structure.attention_masks import has_pretrained_model
from structure.batch_counts import Sum
from structure.joined import users_module
from structure.keywords import Keywords


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The parts of a run that a Trainer works with."""

    experiment: Any  # This is the Experiment, whose module imports this one.
    model: nn.Module
    folder: Path
    progress: Progress
    length: RunLength
    updater: Updater
    weighting: StepWeighting


class Trainer:
    """Runs the training steps.

    A subclass may override `build_optimizers` and `train_step`, and add a `state_dict`.

    Subclasses and hooks may read `experiment`, `settings`, `model`, `module`, `optimizers`, `device`,
    `folder`, `step`, `epoch`, `total_steps`, `process_index` and `process_count`, and call `optimize`,
    `record` and `stop`.
    """

    # `connect_to_run` sets these. Any other name starts with `_`, so that it cannot clash with a subclass's.
    experiment: Any
    settings: TrainSettings
    model: nn.Module
    optimizers: dict[str, Optimizer]
    device: torch.device
    folder: Path
    _compiled: CompiledModel
    _forward: Callable[[Any], Any]
    _knows_padding: bool
    _weighting: StepWeighting
    _progress: Progress
    _length: RunLength
    _updater: Updater
    _parallelism: Parallelism
    _joint: dict[tuple[Optimizer, ...], Any]

    def connect_to_run(self, run: RunContext) -> None:
        """Give this Trainer the model and the other parts of a run, and build its optimizers.

        The constructor cannot do this, since a subclass's constructor takes its arguments from the experiment
        file.
        """
        self.experiment = run.experiment
        self.settings = run.experiment.train
        self.model = run.model
        self.device = run.updater.device
        self.folder = run.folder
        self._progress = run.progress
        self._length = run.length
        self._updater = run.updater
        self._parallelism = run.weighting.parallelism
        self._joint = {}
        self.settings.scheduler.begin_run(run.model)
        self.optimizers = {}  # A subclass's `build_optimizers` may read this.
        self.optimizers = self.build_optimizers()
        self._require_usable_optimizers(self.optimizers)
        self._compiled = CompiledModel(run.model, self.settings.compile, self.device)
        self._forward = partial(self._compiled.forward, training=True)
        # A model that is compiled whole never looks at its masks' values.
        has_masks = isinstance(run.model, Keywords) and has_pretrained_model(run.model)
        self._knows_padding = has_masks and not self._compiled.is_whole
        self._weighting = run.weighting

    def _require_usable_optimizers(self, optimizers: Any) -> None:
        """Raise an InputError, before the run starts, if the result of `build_optimizers` is unusable."""
        if not (isinstance(optimizers, dict) and optimizers):
            raise InputError(
                f"{type(self).__name__}.build_optimizers() must return a dict of optimizers by name, "
                'such as {"main": optimizer}'
            )
        self.settings.scheduler.require_parts_among(optimizers)
        if len(optimizers) > 1 and type(self).train_step is Trainer.train_step:
            self._choose_optimizer("")  # This raises if the default `train_step` cannot step them together.

    def build_optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizers by name.

        The name prefixes an optimizer's logged values, as in `name/loss`. The name "" adds no prefix.
        """
        return self.settings.scheduler.create_optimizers(self.model)

    def run_train_step(self, batches: list[Any]) -> None:
        """Call `train_step` for the loop. A subclass's may run backward passes of its own."""
        if not self._updater.total:  # Collating has left out all the step's samples.
            return
        with self._compiled:
            if type(self).train_step is Trainer.train_step:
                self.train_step(self._with_padding_known(batches))
            else:
                self._parallelism.run_own_step(self.train_step, batches)

    def _with_padding_known(self, batches: list[Any]) -> list[Any]:
        """Return the step's batches, which tell a model of transformers whether their masks have padding."""
        if not self._knows_padding:
            return batches
        model: Any = self.model
        pairs = zip(batches, self._updater.batches, strict=True)
        return [model.with_padding_known(batch, fetched.content) for batch, fetched in pairs]

    def train_step(self, batches: list[Any]) -> None:
        """Take one step on `accumulate` batches, which are already on the device."""
        with self._parallelism.managed_update():  # The first use of `count` makes dry passes.
            self.optimize(batches, self._forward, count=self._weighting.count)

    def optimize(
        self,
        batches: list[Any],
        compute_loss: Callable[[Any], Any],
        optimizer: str | Sequence[str] = "",
        count: LossCount | Sum | None = None,
    ) -> None:
        """Take one optimizer update, with the experiment's precision, clipping and logging.

        Args:
            batches: The batches that `train_step` was given.
            compute_loss: Takes a batch, and returns what a model's `forward` does, or just the loss.
            optimizer: An optimizer's name, or the names of several that share the update. The default is the
                run's only optimizer, or else all the optimizers that the experiment file describes.
            count: Takes a batch, and returns the number of items, such as tokens, that its loss averages
                over. Batches are weighted by that number. The default is the number of samples.
        """
        if len(batches) != len(self._updater.batches):
            raise InputError(f"optimize() takes the step's batches and one of {list(self.optimizers)}")
        if not optimizer and len(self.optimizers) == 1:
            name, (chosen,) = "", self.optimizers.values()
        else:
            name, chosen = self._choose_optimizer(optimizer)
        with self._parallelism.managed_update():
            self._updater.update(name, chosen, compute_loss, batches, self.step + 1, count)

    def _choose_optimizer(self, wanted: str | Sequence[str]) -> tuple[str, Any]:
        """Return `(log prefix, optimizer)` for the `optimizer` argument of `optimize`.

        Several names give a JointOptimizer, which steps them together. An empty `wanted` selects all the
        optimizers that the experiment file describes.
        """
        if wanted:
            names = [wanted] if isinstance(wanted, str) else list(wanted)
        else:
            names = [
                name for name in ("", *self.settings.scheduler.made_for_parts) if name in self.optimizers
            ]
        if not names or not self.optimizers.keys() >= set(names):
            raise InputError(
                f"optimize() takes the step's batches and one of {list(self.optimizers)}, or a list of "
                "them; name it in your Trainer's `train_step`"
            )
        label = "+".join(filter(None, names)) if wanted else ""
        chosen = tuple(self.optimizers[name] for name in names)
        if len(chosen) == 1:
            return label, chosen[0]
        # The JointOptimizer is cached, since the buckets of the gradient all-reduce belong to that object.
        if chosen not in self._joint:
            self._joint[chosen] = JointOptimizer({name: self.optimizers[name] for name in names})
        return label, self._joint[chosen]

    def record(self, name: str, value: Any) -> None:
        """Log the mean of a value over the steps until the next logging step."""
        self._updater.metrics.means.add(metric_name(name), detached(mean_as_scalar(value)))

    def stop(self, reason: str) -> None:
        """Make this step the run's last."""
        self._progress.ended_by = str(reason)

    @cached_property
    def module(self) -> nn.Module:
        """The user's module, without the wrapper that adds the builder's loss. A subclass may set it."""
        return users_module(self.model)

    @property
    def step(self) -> int:
        """The number of steps that are finished."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epoch of the step that is running or that ran last, counted from 0."""
        return self._progress.epoch

    @property
    def total_steps(self) -> int | None:
        """The run's length in steps, or None if it cannot be known."""
        return self._length.steps

    @property
    def process_index(self) -> int:
        return self._updater.metrics.group.rank

    @property
    def process_count(self) -> int:
        return self._updater.metrics.group.size
