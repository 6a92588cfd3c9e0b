"""The learning-rate range test: a dry run in which the rate rises with each step, until the loss does."""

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
RUNAWAY = 2
NO_PARAMETER = "no parameter takes its rate from `train.scheduler.optimizer`; use `labrig search`"


def rate_paths(config: ExperimentConfig) -> list[str]:
    """Return the settings that must get a new learning rate: the optimizer's, and any that overrule it.

    Raise an InputError if the schedule ignores the optimizer's rate and no single key holds its own.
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
    """Train in a dry run while the optimizer's rate rises, and return the loss at each rate.

    The dry run's optimizer is given a rate that the file has nowhere. The parameter groups that end up with
    this marker are those that take the optimizer's rate, even if another group's rate equalled the file's.
    """
    config.require_training()
    optimizer = config.settings.train.scheduler.optimizer
    if optimizer is None:
        raise InputError(NO_PARAMETER)
    # The marker is near the file's rate, which the schedule accepts, and is not changed by a GPU's float32.
    marker_rate = float(np.float32((optimizer.arguments.get("lr") or 1e-3) * 1.0001))
    marked_config = config.with_overrides(dict.fromkeys(rate_paths(config), marker_rate))
    return dry_run(marked_config, partial(train_with_rising_rate, marker_rate))


class RateSetter:
    """A hook that replaces the schedule during a range test.

    Before each step it gives `rate` to the parameter groups that were configured with `marker_rate`, and
    holds every other group at the rate that the file gives it.
    """

    def __init__(self, optimizers: Optimizers, marker_rate: float) -> None:
        self.optimizers = optimizers
        self.marker_rate = marker_rate
        self.rate = 0.0
        if not any(rate == marker_rate for _, rate in self.configured_rates()):
            raise InputError(NO_PARAMETER)

    def configured_rates(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Yield each parameter group that has a rate, with the rate that it had before any schedule."""
        for name, optimizer in self.optimizers.by_name.items():
            for group, options in zip(optimizer.param_groups, self.optimizers.configured[name], strict=False):
                if options.get("lr") is not None:
                    yield group, options["lr"]

    def before_step(self, trainer: Any) -> None:
        """Set the rate of every parameter group, over what the schedule has just set."""
        for group, configured_rate in self.configured_rates():
            group["lr"] = self.rate if configured_rate == self.marker_rate else configured_rate


def train_with_rising_rate(marker_rate: float, setup: Setup, loop: TrainingLoop) -> LossCurve:
    """Take one step at each of the rising RATES, and return the losses up to where the model diverges."""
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
            if has_run_away(losses):
                break
        elif is_past_lowest_rates(losses):  # The update was skipped, since it was not finite.
            break
    if len(losses) < START_STEPS:
        raise InputError(
            "the loss is not finite or runs away even at the lowest rates, so no rate can mend it"
        )
    return LossCurve(np.array(rates), np.array(losses))


class WeightSnapshot:
    """A copy, on the CPU, of the parameters that a model trains and of its buffers."""

    def __init__(self, model: nn.Module) -> None:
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
    """Return whether a step failed because too high a rate had spoiled the model's weights.

    Some models raise an error when their values explode. To tell that from a bug, the step is taken again
    with the initial weights. The rate is to blame if it then succeeds. The model is of no use afterwards.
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
    """Return whether the range test has taken so many steps that its rate could harm a model."""
    return len(losses) > START_STEPS + WINDOW


def has_run_away(losses: list[float]) -> bool:
    """Return whether the latest losses lie so far above the first ones that the range test should end.

    That is above them by RUNAWAY times the loss's fall so far, or times its initial size if that is more.
    """
    if not is_past_lowest_rates(losses):
        return False
    initial_loss = np.mean(losses[:START_STEPS])
    allowed_rise = RUNAWAY * max(initial_loss - min(losses), abs(initial_loss))
    return bool(np.median(losses[-5:]) > initial_loss + allowed_rise)


def only_loss(means: dict[str, float], optimizer_names: list[str]) -> float:
    """Return the total loss among a step's logged values, or raise an InputError if it has not just one.

    An update logs its total as `loss`, or as `critic/loss` or `a+b/loss` if it names its optimizers.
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
