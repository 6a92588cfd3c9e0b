"""The learning-rate range test: a dry run that raises the rate with each step, until the loss diverges."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from concern.errors import InputError
from data.loading.feeds import Batch
from experiment.config import ExperimentConfig
from experiment.optim.optimizers import Optimizers
from experiment.training.loop import TrainingLoop
from experiment.training.metrics import Diverged
from experiment.tuning.dry_run import dry_run, fetch_batches, take_step
from experiment.tuning.loss_curve import START_STEPS, WINDOW, LossCurve
from experiment.tuning.rate_settings import (
    OPTIMIZER_RATE_PATH,
    SCHEDULE_PATH,
    describe_ignored_rate,
    is_optimizer_rate_ignored,
    schedule_rate_paths,
)
from experiment.workflows.train_setup import Setup

RATES = np.geomspace(1e-7, 100, 226)  # That is 25 steps for each factor of ten.
DIVERGENCE_FACTOR = 2  # This scales how far the loss may rise before the test ends; see `has_diverged`.
NO_PARAMETER_MESSAGE = "no parameter takes its rate from `train.scheduler.optimizer`; use `labrig search`"


def rate_paths(config: ExperimentConfig) -> list[str]:
    """Return the dotted paths of all settings to override in order to change the learning rate.

    These are the optimizer's `lr` and, if the schedule ignores that, the schedule's own rate. Raise an
    InputError if such a schedule has no single key for its rate.
    """
    if not is_optimizer_rate_ignored(config):
        return [OPTIMIZER_RATE_PATH]
    if paths := schedule_rate_paths(config):
        return [OPTIMIZER_RATE_PATH, *paths]
    raise InputError(
        f"{describe_ignored_rate(config)}, so no override could set the rate. Find it with "
        f"`{SCHEDULE_PATH}=null`, and make it the schedule's highest"
    )


def range_test(config: ExperimentConfig) -> LossCurve:
    """Run a learning-rate range test: train with a rising rate, and return the loss at each rate.

    Only the parameter groups that inherit the optimizer's `lr` are tested, not those with an `lr` of their
    own. To tell them apart even when the two values are equal, the optimizer's `lr` is replaced with an
    unusual marker value. The groups that end up with the marker are the ones that inherit it.
    """
    config.require_training()
    optimizer = config.settings.train.scheduler.optimizer
    if optimizer is None:
        raise InputError(NO_PARAMETER_MESSAGE)
    # The marker is close to the configured rate, so that the schedule accepts it. It is exact in float32, so
    # that storing it in a GPU tensor does not change it.
    marker_rate = float(np.float32((optimizer.arguments.get("lr") or 1e-3) * 1.0001))
    marked_config = config.with_overrides(dict.fromkeys(rate_paths(config), marker_rate))
    return dry_run(marked_config, partial(train_with_rising_rate, marker_rate))


class RateSetter:
    """A hook that replaces the learning-rate schedule during a range test.

    Before each step it sets `rate` on the parameter groups under test, which are those that were configured
    with `marker_rate`. Every other group stays at its configured rate.
    """

    def __init__(self, optimizers: Optimizers, marker_rate: float) -> None:
        """Prepare a learning-rate range test of the groups whose configured rate is `marker_rate`.

        Raise InputError if no parameter group has that rate.
        """
        self.optimizers = optimizers
        self.marker_rate = marker_rate
        self.rate = 0.0
        if not any(rate == marker_rate for _, rate in self.configured_rates()):
            raise InputError(NO_PARAMETER_MESSAGE)

    def configured_rates(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Yield (parameter group, its learning rate before any schedule) for each group that has an `lr`."""
        for name, optimizer in self.optimizers.by_name.items():
            for group, options in zip(optimizer.param_groups, self.optimizers.configured[name], strict=False):
                if options.get("lr") is not None:
                    yield group, options["lr"]

    def before_step(self, trainer: Any) -> None:
        """Set the learning rate of every parameter group, overwriting what the schedule has just set."""
        for group, configured_rate in self.configured_rates():
            group["lr"] = self.rate if configured_rate == self.marker_rate else configured_rate


def train_with_rising_rate(marker_rate: float, setup: Setup, loop: TrainingLoop) -> LossCurve:
    """Take one step at each of the rising RATES, and return the losses up to where the model diverges.

    This is the body of the learning-rate range test. Only the parameter groups that were configured with
    `marker_rate` get the rising rate.
    """
    rate_setter = RateSetter(loop.optimizers, marker_rate)
    loop.hooks.add(rate_setter)
    initial_weights = WeightSnapshot(setup.model)
    rates: list[float] = []
    losses: list[float] = []
    for rate in RATES.tolist():
        rate_setter.rate = rate
        step, batches = loop.progress.step, fetch_batches(loop)
        try:
            take_step(loop, batches)
            means = loop.updater.metrics.take_means()
        except Exception as error:
            rate_setter.rate = 0.0
            if is_past_lowest_rates(losses) and is_caused_by_rate(
                error, loop, step, batches, initial_weights
            ):
                break
            raise
        if means:
            rates.append(rate)
            losses.append(only_loss(means, list(loop.optimizers.by_name)))
            if has_diverged(losses):
                break
        elif is_past_lowest_rates(losses):  # Nothing was logged: a non-finite update was skipped.
            break
    if len(losses) < START_STEPS:
        raise InputError(
            "the loss is not finite or runs away even at the lowest rates, so no rate can fix it"
        )
    return LossCurve(np.array(rates), np.array(losses))


class WeightSnapshot:
    """A copy, on the CPU, of a model's trainable parameters and buffers, from which they can be restored."""

    def __init__(self, model: nn.Module) -> None:
        """Copy the model's trainable parameters and its buffers to the CPU."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.copies = [
            (tensor, tensor.detach().to("cpu", copy=True)) for tensor in [*trained, *model.buffers()]
        ]

    def restore(self) -> None:
        """Write the copied values back into the model's tensors."""
        with torch.no_grad():
            for tensor, copy in self.copies:
                tensor.copy_(copy)


def is_caused_by_rate(
    error: Exception, loop: TrainingLoop, step: int, batches: list[Batch], initial_weights: WeightSnapshot
) -> bool:
    """Return whether a step raised `error` because too high a learning rate had ruined the model's weights.

    Some models raise an error when their values explode. To distinguish that from a bug, the failed step is
    repeated on the same batches with the initial weights. If it then succeeds, the rate was the cause. This
    overwrites the model's weights, so the range test cannot continue afterwards.
    """
    if isinstance(error, Diverged):
        return True
    try:
        initial_weights.restore()
        loop.progress.step = step
        take_step(loop, batches)
    except Exception:
        return False
    return True


def is_past_lowest_rates(losses: list[float]) -> bool:
    """Return whether the range test, which has one loss per step, is past its first, harmlessly small rates.

    Until then, an error or a rising loss is not blamed on the learning rate.
    """
    return len(losses) > START_STEPS + WINDOW


def has_diverged(losses: list[float]) -> bool:
    """Return whether the loss has risen so far above its initial value that the range test should end.

    The median of the last five losses is compared with the initial loss. It may exceed that by
    DIVERGENCE_FACTOR times the larger of two amounts: the loss's greatest drop so far, and the magnitude of
    the initial loss.
    """
    if not is_past_lowest_rates(losses):
        return False
    initial_loss = np.mean(losses[:START_STEPS])
    allowed_rise = DIVERGENCE_FACTOR * max(initial_loss - min(losses), abs(initial_loss))
    return bool(np.median(losses[-5:]) > initial_loss + allowed_rise)


def only_loss(means: dict[str, float], optimizer_names: list[str]) -> float:
    """Return the total loss among a step's logged `means`. Raise an InputError unless there is exactly one.

    The total is logged as `loss`. An update that names its optimizers prefixes their names, as in
    `critic/loss` or `a+b/loss`. A step may thus have several totals, but a range test can follow only one.
    """
    loss_names = []
    for name in means:
        prefix, _, key = name.rpartition("/")
        if key == "loss" and (not prefix or set(prefix.split("+")) <= set(optimizer_names)):
            loss_names.append(name)
    if len(loss_names) != 1:
        listed = ", ".join(loss_names) or "none"
        raise InputError(f"`find lr` follows one loss, but a step has {listed}; use `labrig search`")
    return means[loss_names[0]]
