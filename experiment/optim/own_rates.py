"""Finding out whether a schedule sets its own learning rate, and so ignores the optimizer's `lr`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from concern.config.markers import Objection
from concern.config.nodes import Node, Origin
from concern.config.plan import Call, Construction, calls_in
from concern.config.signature import signature_of
from concern.nested import leaves
from concern.seeding import preserving_generators
from experiment.optim.db_learning_rate import BuiltinLearningRate
from experiment.optim.errors import OptimizerError
from experiment.optim.learning_rates import Schedule, with_inner_schedules
from experiment.optim.named_schedulers import build_named_scheduler

RATE_KEYS = ("lr", "max_lr")  # These are the documented keys for the rate of a schedule that has one.
SIMULATED_EPOCHS, SIMULATED_STEPS = 100, 10_000

log = logging.getLogger("labrig")


def nested_schedules(call: Any, path: str) -> dict[str, Call]:
    """Return the constructor call of the schedule at the dotted `path`, and those of its inner schedules.

    A schedule such as a warm-up wraps another as its `origin_lr`. The keys are the schedules' dotted paths in
    the experiment, with the outermost first.
    """
    calls = {}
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


def ignores_optimizer_rate(call: Call, construction: Construction) -> bool:
    """Return whether the schedule that `call` builds sets the rate without regard to the optimizer's `lr`.

    If so, overriding the optimizer's `lr` alone, with --lr or in a search, would have no effect. The schedule
    is built to find out. A torch-style scheduler is simulated on dummy optimizers. A schedule with a
    `get_learning_rate` method never receives the optimizer's rate, unless it is a built-in schedule whose own
    `lr` is unset.
    """
    if any(map(is_torch_cyclic_schedule, nested_schedules(call, "").values())):
        return True
    schedule = construction.build(call)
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


def own_rate_paths(schedule: Call | None, schedule_path: str) -> list[str]:
    """Return the dotted paths of the `lr` or `max_lr` keys by which the schedule sets its own learning rate.

    These are the keys to override when the schedule ignores the optimizer's `lr`. Nested schedules are
    included. A schedule is left out if no single setting is its rate: it takes neither key or both, has a
    list of rates there, or was given as an already built object.
    """
    paths = []
    for path, call in nested_schedules(schedule, schedule_path).items():
        if call.ready_made is not None:
            continue
        arguments, parameters = call.arguments, signature_of(call.component).parameters
        if builds_subclass_of(call, BuiltinLearningRate) and is_torch_cyclic_schedule(call):
            path, arguments, parameters = f"{path}.kwargs", scheduler_arguments(call), {}
        keys = [key for key in RATE_KEYS if key in parameters or key in arguments]
        if len(keys) == 1 and not isinstance(arguments.get(keys[0]), list | tuple):
            paths.append(f"{path}.{keys[0]}")
    return paths


def overruled_settings(optimizer: Call, schedule: Call) -> Iterator[Objection]:
    """Yield a config error if the user sets an optimizer's rate or momentum that the schedule would ignore.

    The arguments are constructor calls in the config. A value that comes from the same file as the schedule,
    or from a file that it imports, is accepted: many files give both, and the schedule is clearly meant to
    win. But a value from an override or a later file is meant to change the run, and would silently fail to.
    """
    path = ".".join(schedule.path)
    calls = list(nested_schedules(schedule, path).values())
    if is_laid_over(optimizer, "lr", calls) and is_rate_overruled(optimizer.arguments["lr"], schedule):
        paths = own_rate_paths(schedule, path)
        key = f"`{paths[0]}`" if paths else f"the key of `{path}` that gives its rate"
        yield Objection(
            schedule,
            f"the schedule has a rate of its own, so the optimizer's `lr` from {place_of(optimizer, 'lr')} "
            "would have no effect",
            f"set, sweep or search {key} instead",
        )
    is_cycled = is_torch_cyclic_schedule(calls[-1]) and scheduler_arguments(calls[-1]).get(
        "cycle_momentum", True
    )
    for key, name in (("momentum", "`momentum`"), ("betas", "first of `betas`")):
        if is_cycled and is_laid_over(optimizer, key, calls) and sets_momentum(optimizer, key):
            yield Objection(
                schedule,
                f"the schedule cycles the momentum, so the optimizer's {name} from "
                f"{place_of(optimizer, key)} would have no effect",
                "give the schedule `cycle_momentum: false`, or set its `base_momentum` and `max_momentum`",
            )


def sets_momentum(optimizer: Call, key: str) -> bool:
    """Return whether the optimizer's argument `key`, which is `momentum` or `betas`, chooses a momentum.

    `betas` does not if its first value is the default. It is then given for its second, which is not cycled.
    """
    if key == "momentum":
        return True
    default = getattr(signature_of(optimizer.component).parameters.get(key), "default", None)
    betas = optimizer.arguments[key]
    return isinstance(default, tuple) and isinstance(betas, list | tuple) and list(betas[:1]) != [default[0]]


def require_rate_not_overridden(settings: Call) -> None:
    """Raise OptimizerError if the optimizer's `lr` was set later than the `lr` of each parameter group.

    `settings` is the section of an optimizer in which every parameter is in a group with a rate of its own.
    An `lr` beside or before those groups is only their fallback, but a later one is meant to change the run.
    """
    optimizer, schedule = settings.arguments["optimizer"], settings.arguments.get("learning_rate")
    if not (isinstance(optimizer, Call) and "lr" in optimizer.nodes):
        return
    if any(map(is_torch_cyclic_schedule, nested_schedules(schedule, "").values())):
        return  # `--lr` sets the schedule's rate too.
    groups = settings.nodes["parameter_groups"]
    priority = last_origin(optimizer.nodes["lr"]).source.priority
    if all(priority > last_origin(node).source.priority for node in nodes_in(groups)):
        raise OptimizerError(
            f"no parameter takes its rate from the optimizer's `lr` in {place_of(optimizer, 'lr')}, since "
            "each is in a group with its own; set the rates under `parameter_groups` instead"
        )


def nodes_in(node: Node) -> Iterator[Node]:
    """Yield a YAML node, and all the values of its mappings, however deeply they are nested."""
    yield node
    for entry in getattr(node, "entries", {}).values():
        yield from nodes_in(entry.node)


def is_laid_over(optimizer: Call, key: str, schedules: list[Call]) -> bool:
    """Return whether the optimizer's argument `key` was set on top of the config that defines the schedules.

    That is so if an override set it, or a file that is applied after all of the schedules' files. A flag does
    not count, since `--lr` sets the schedule's rate too. Overrides that give a whole optimizer and a whole
    schedule count as one file.
    """
    if key not in optimizer.nodes or key not in optimizer.arguments:
        return False
    source = last_origin(optimizer.nodes[key]).source
    if source.is_override:
        is_set_alone = source.text.partition("=")[0].endswith(f".{key}")
        return source.name != "flag" and (is_set_alone or not schedules[0].origin.source.is_override)
    origins = [
        origin for call in schedules for origin in (call.origin, *map(last_origin, call.nodes.values()))
    ]
    return all(source.priority > origin.source.priority for origin in origins)


def last_origin(node: Node) -> Origin:
    """Return where a value was last set: at its own key, or at a key that its `${…}` refers to."""
    return max([node.origin, *getattr(node, "filled_from", ())], key=lambda origin: origin.source.priority)


def place_of(call: Call, key: str) -> str:
    """Return where an argument was set, for a message: its file and line, or the words "an override"."""
    origin = last_origin(call.nodes[key])
    return "an override" if origin.source.is_override else str(origin)


def is_rate_overruled(rate: Any, schedule: Call) -> bool:
    """Return whether the schedule would make the optimizer's `lr`, whose value is `rate`, have no effect.

    The result is False if the same value is among the schedule's own arguments.
    """
    for call in calls_in(schedule):
        if hasattr(call.component, "before_train"):  # As a hook, it can read the optimizer's rate.
            return False
        if any(isinstance(value, int | float) and value == rate for _, value in leaves(call.arguments)):
            return False
    # If the schedule cannot be built, the run reports that later, with its location in the experiment file.
    with preserving_generators(), suppress(Exception):
        return ignores_optimizer_rate(schedule, Construction(lambda path: None, {}))
    return False


def scheduler_arguments(call: Call) -> dict[str, Any]:
    """Return the keyword arguments that a call gives to torch's scheduler, directly or under `kwargs`."""
    return (
        call.arguments.get("kwargs", {}) if builds_subclass_of(call, BuiltinLearningRate) else call.arguments
    )
