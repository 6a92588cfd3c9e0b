"""Finding which setting determines the learning rate: the optimizer's `lr`, or a key of the schedule."""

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
SIMULATED_EPOCHS, SIMULATED_STEPS = 100, 10_000

log = logging.getLogger("labrig")


def schedule_calls(config: ExperimentConfig) -> dict[str, Call]:
    """Return the constructor calls of the learning-rate schedule and of the schedules nested in it.

    A schedule such as a warm-up wraps another as its `origin_lr`. The keys are the schedules' dotted paths in
    the experiment, with the outermost first.
    """
    calls = {}
    path, call = SCHEDULE_PATH, config.settings.train.scheduler.learning_rate
    while isinstance(call, Call):
        calls[path] = call
        path, call = f"{path}.origin_lr", call.arguments.get("origin_lr")
    return calls


def builds_subclass_of(call: Call, *classes: type) -> bool:
    """Return whether `call`, a constructor call in the config, builds one of these classes or a subclass."""
    return isinstance(call.component, type) and issubclass(call.component, classes)


def is_torch_cyclic_schedule(call: Call) -> bool:
    """Return whether `call` builds torch's OneCycleLR or CyclicLR, whose peak rate is its `max_lr`.

    BuiltinLearningRate is a wrapper that builds the torch scheduler named by its `klass` argument.
    """
    if builds_subclass_of(call, BuiltinLearningRate):
        return call.arguments["klass"] in (OneCycleLR.__name__, CyclicLR.__name__)
    return builds_subclass_of(call, OneCycleLR, CyclicLR)


def is_optimizer_rate_ignored(config: ExperimentConfig) -> bool:
    """Return whether the learning-rate schedule sets the rate without regard to the optimizer's `lr`.

    If so, overriding the optimizer's `lr` alone, with --lr or in a search, would have no effect. The schedule
    is built to find out. A torch-style scheduler is simulated on dummy optimizers. A schedule with a
    `get_learning_rate` method never receives the optimizer's rate, unless it is a built-in schedule whose own
    `lr` is unset.
    """
    call = config.settings.train.scheduler.learning_rate
    if call is None:
        return False
    if any(map(is_torch_cyclic_schedule, schedule_calls(config).values())):
        return True
    schedule = Construction(config.seed_for, config.flags).build(call)
    if isinstance(schedule, partial):
        return has_same_rates_for_any_optimizer(schedule)
    innermost = with_inner_schedules(schedule)[-1]
    return not isinstance(innermost, Schedule) or innermost.lr is not None


def has_same_rates_for_any_optimizer(scheduler_factory: partial[Any]) -> bool:
    """Return whether a torch-style scheduler sets the same learning rates whatever the optimizer's `lr` is.

    The scheduler is stepped on two dummy optimizers, one with a tiny `lr` and one with a large `lr`, until
    their rates differ or a long simulated run is over.
    """
    low_rates, high_rates = (scheduled_rates(scheduler_factory, rate) for rate in (1e-6, 1.0))
    has_agreed = False
    # A scheduler may raise an error when stepped past its end. If it has a bug, the real run reports that.
    with silencing_log(), suppress(Exception):
        for low_rate, high_rate in zip(low_rates, high_rates, strict=True):
            if low_rate != high_rate:
                return False
            has_agreed = True
    return has_agreed


def scheduled_rates(scheduler_factory: partial[Any], optimizer_rate: float) -> Iterator[float]:
    """Yield the learning rate that a torch-style scheduler sets at each step of a simulated run.

    The scheduler drives a dummy optimizer whose `lr` is `optimizer_rate`.
    """
    options = {"lr": optimizer_rate, "momentum": 0.9}
    optimizer = torch.optim.Optimizer([torch.zeros(1)], options)
    schedule = build_named_scheduler(
        scheduler_factory, optimizer, [options], SIMULATED_EPOCHS, SIMULATED_STEPS
    )
    group = optimizer.param_groups[0]
    for step in range(SIMULATED_STEPS):
        schedule.move_to(step * SIMULATED_EPOCHS // SIMULATED_STEPS, step)
        schedule.update_group(group, 0, options)
        yield group["lr"]


@contextmanager
def silencing_log() -> Iterator[None]:
    """Suppress labrig's log messages in the block, so that a simulated run prints nothing."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def schedule_rate_paths(config: ExperimentConfig) -> list[str]:
    """Return the dotted paths of the `lr` or `max_lr` keys by which the schedule sets its own learning rate.

    These are the keys to override when the schedule ignores the optimizer's `lr`. Nested schedules are
    included. A schedule is left out if no single setting is its rate: it takes neither key or both, has a
    list of rates there, or was given as an already built object.
    """
    paths = []
    for path, call in schedule_calls(config).items():
        if call.ready_made is not None:
            continue
        arguments, parameters = call.arguments, signature_of(call.component).parameters
        if builds_subclass_of(call, BuiltinLearningRate) and is_torch_cyclic_schedule(call):
            path, arguments, parameters = f"{path}.kwargs", arguments.get("kwargs", {}), {}
        keys = [key for key in RATE_KEYS if key in parameters or key in arguments]
        if len(keys) == 1 and not isinstance(arguments.get(keys[0]), list | tuple):
            paths.append(f"{path}.{keys[0]}")
    return paths


def describe_ignored_rate(config: ExperimentConfig) -> str:
    """Return the start of an error message about a schedule that ignores the optimizer's rate."""
    path, call = list(schedule_calls(config).items())[-1]
    return f"{call.name}, at `{path}`, ignores the optimizer's rate and has no single `lr` or `max_lr`"
