"""Which setting of an experiment decides its learning rate: the optimizer's, or one of its schedule's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from concern.config.plan import Call, Construction
from concern.config.signature import signature_of
from experiment.config import ExperimentConfig
from experiment.optim.db_learning_rate import BuiltinLearningRate
from experiment.optim.learning_rates import Schedule, with_inner_schedules
from experiment.optim.named_schedulers import build_named_scheduler

OPTIMIZER_RATE_PATH = "train.scheduler.optimizer_args.lr"
SCHEDULE_PATH = "train.scheduler.learning_rate"
RATE_KEYS = ("lr", "max_lr")  # These are the documented keys for the rate of a schedule that has one.
OBSERVED_EPOCHS, OBSERVED_STEPS = 100, 10_000

log = logging.getLogger("labrig")


def schedule_calls(config: ExperimentConfig) -> dict[str, Call]:
    """Return the main schedule and each that it wraps as `origin_lr`, by path, with the outermost first."""
    calls = {}
    path, call = SCHEDULE_PATH, config.settings.train.scheduler.learning_rate
    while isinstance(call, Call):
        calls[path] = call
        path, call = f"{path}.origin_lr", call.arguments.get("origin_lr")
    return calls


def builds_subclass_of(call: Call, *classes: type) -> bool:
    """Return whether a call of the plan constructs one of these classes, or a subclass of one."""
    return isinstance(call.component, type) and issubclass(call.component, classes)


def is_cycle_of_torch(call: Call) -> bool:
    """Return whether a schedule is torch's OneCycleLR or CyclicLR, whose peak is its `max_lr`."""
    if builds_subclass_of(call, BuiltinLearningRate):
        return call.arguments["klass"] in (OneCycleLR.__name__, CyclicLR.__name__)
    return builds_subclass_of(call, OneCycleLR, CyclicLR)


def is_optimizer_rate_ignored(config: ExperimentConfig) -> bool:
    """Return whether the main schedule sets the learning rate without regard to the optimizer's `lr`.

    The schedule is built to find that out. One with `get_learning_rate` is never told the optimizer's rate,
    unless it is a built-in schedule with no `lr`. A scheduler of torch's kind is run on stand-in optimizers.
    """
    call = config.settings.train.scheduler.learning_rate
    if call is None:
        return False
    if any(map(is_cycle_of_torch, schedule_calls(config).values())):
        return True
    schedule = Construction(config.seed_for, config.flags).build(call)
    if isinstance(schedule, partial):
        return has_same_rates_for_any_optimizer(schedule)
    innermost = with_inner_schedules(schedule)[-1]
    return not isinstance(innermost, Schedule) or innermost.lr is not None


def has_same_rates_for_any_optimizer(scheduler_factory: partial[Any]) -> bool:
    """Return whether a scheduler of torch's kind is seen to set the same rates in two unlike optimizers.

    One optimizer starts with a tiny rate and one with a large rate. The scheduler is stepped on both, until
    their rates differ or a long run is over.
    """
    low_rates, high_rates = (scheduled_rates(scheduler_factory, rate) for rate in (1e-6, 1.0))
    has_agreed = False
    # A scheduler may refuse to go past its end. If it has a real fault, the real run reports that.
    with silencing_log(), suppress(Exception):
        for low_rate, high_rate in zip(low_rates, high_rates, strict=True):
            if low_rate != high_rate:
                return False
            has_agreed = True
    return has_agreed


def scheduled_rates(scheduler_factory: partial[Any], optimizer_rate: float) -> Iterator[float]:
    """Yield the rate that a scheduler of torch's kind sets in each step of an imagined run."""
    options = {"lr": optimizer_rate, "momentum": 0.9}
    optimizer = torch.optim.Optimizer([torch.zeros(1)], options)
    schedule = build_named_scheduler(scheduler_factory, optimizer, [options], OBSERVED_EPOCHS, OBSERVED_STEPS)
    group = optimizer.param_groups[0]
    for step in range(OBSERVED_STEPS):
        schedule.move_to(step * OBSERVED_EPOCHS // OBSERVED_STEPS, step)
        schedule.update_group(group, 0, options)
        yield group["lr"]


@contextmanager
def silencing_log() -> Iterator[None]:
    """Drop labrig's messages in the block, where they would be about a run that is only imagined."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def schedule_rate_paths(config: ExperimentConfig) -> list[str]:
    """Return the paths of the keys that hold the rate of a schedule which ignores the optimizer's.

    Such a key is `lr` or `max_lr`. The list is empty if the schedule takes neither, takes both, or has a list
    of rates there, since no one setting is then its rate.
    """
    paths = []
    for path, call in schedule_calls(config).items():
        if call.ready_made is not None:
            continue
        arguments, parameters = call.arguments, signature_of(call.component).parameters
        if builds_subclass_of(call, BuiltinLearningRate) and is_cycle_of_torch(call):
            path, arguments, parameters = f"{path}.kwargs", arguments.get("kwargs", {}), {}
        keys = [key for key in RATE_KEYS if key in parameters or key in arguments]
        if len(keys) == 1 and not isinstance(arguments.get(keys[0]), list | tuple):
            paths.append(f"{path}.{keys[0]}")
    return paths


def describe_ignored_rate(config: ExperimentConfig) -> str:
    """Return the start of an error message about a schedule that ignores the optimizer's rate."""
    path, call = list(schedule_calls(config).items())[-1]
    return f"{call.name}, at `{path}`, ignores the optimizer's rate and has no single `lr` or `max_lr`"
