"""Using a torch-style LR scheduler, from torch, transformers or the user's code, as `learning_rate`."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Annotated, Any, Literal, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from concern.config.markers import Role, SuppliedArguments
from concern.errors import InputError
from experiment.optim.closures import can_be_called
from experiment.optim.errors import OptimizerError
from experiment.optim.scheduler_factories import (
    RUN_LENGTH_ARGUMENTS,
    Factory,
    default_interval,
    factories_in,
    lacks_mode,
    makes_instance_of,
    signature_of,
    with_length,
    with_mode,
)
from experiment.optim.scheduler_replay import Options, ReplayedSchedule, SchedulerReplay, TimedScheduler
from experiment.run.scores import Scores, find_score

log = logging.getLogger("labrig")

# The experiment file may give these keys along with a scheduler's arguments. labrig reads them itself.
LABRIG_KEYS = (("interval", Literal["step", "epoch", "validation"] | None), ("monitor", str | None))
RATE_LIST_ARGUMENTS = ("max_lr", "base_lr")  # These may list a rate for each parameter group.
Factor = Callable[[int], float]
# Torch annotates these arguments with names that exist only for type checkers.
ANNOTATIONS = (("lr_lambda", Factor | list[Factor]), ("scale_fn", Factor), ("schedulers", list[LRScheduler]))


class Scheduler(Protocol):
    """The methods by which the config check recognizes a torch-style LR scheduler."""

    def step(self) -> None: ...

    def get_last_lr(self) -> list[float]: ...


NamedScheduler = Annotated[
    Callable[..., Scheduler],
    Role("torch_scheduler", home="torch.optim.lr_scheduler"),
    SuppliedArguments(
        ("optimizer",), ANNOTATIONS, unless_given=RUN_LENGTH_ARGUMENTS, extra=LABRIG_KEYS, nests=True
    ),
]


class PlateauScheduler(ReplayedSchedule):
    """Drives a torch-style scheduler that is stepped with each validation's score, like ReduceLROnPlateau.

    It is a hook of the loop. Its `record` holds the scores so far, and goes into checkpoints, so that a
    resume can step a new scheduler through them.

    Args:
        monitor: The score to monitor; by default the one that selects the `best` checkpoint.
    """

    def __init__(self, replay: SchedulerReplay, monitor: str | None) -> None:
        """Prepare to step a scheduler such as ReduceLROnPlateau with the validation score `monitor`.

        With None, the score is the one that selects the `best` checkpoint.
        """
        super().__init__(replay)
        self.factory_without_mode = replay.factory
        self.monitor = monitor
        self.lacks_mode = lacks_mode(replay.factory)
        self.record: dict[str, Any] = {"metric": None, "mode": None, "scores": []}

    def move_to(self, epoch: int, step: int) -> None:
        """Go to the scheduler's state after all validations so far. The epoch and step do not matter."""
        scores = self.record["scores"]
        self.replay.seek(len(scores), scores)

    def after_validation(self, trainer: Any, scores: Scores) -> None:
        """Append this validation's score to `record`, from which the scheduler is stepped.

        If the monitored metric or its direction has changed, as it may on a resume, the record and the
        scheduler are reset first.
        """
        best = trainer.settings.model_saver.best
        loader, name = find_score(self.monitor or best.metric, scores)
        metric = f"{loader}/{name}"
        mode = best.mode if metric == best.metric else best.direction_of(name)
        if (metric, mode) != (self.record["metric"], self.record["mode"]):
            if mode is None and self.lacks_mode:
                raise InputError(
                    f"labrig cannot tell whether a higher or a lower {metric} is better; "
                    f"give {self.name} `mode: max` or `mode: min`"
                )
            remark = "; it starts afresh" if self.record["scores"] else ""
            self.load_record({"metric": metric, "mode": mode, "scores": []})
            direction = "highest" if getattr(self.replay.scheduler, "mode", mode) == "max" else "lowest"
            log.info(f"{self.name} follows the {direction} {metric}{remark}")
        self.record["scores"].append(float(scores[loader][name]))

    def forget_scores(self) -> None:
        """Keep the present rates, and compare no later score with an earlier one."""
        self.record["scores"].append(None)

    def load_record(self, record: dict[str, Any]) -> None:
        """Replace the history of validation scores, and rebuild the scheduler with that history's `mode`."""
        self.record = record
        factory = self.factory_without_mode
        self.replay.restart(with_mode(factory, record["mode"]) if record["mode"] else factory)


def build_named_scheduler(
    factory: Factory, optimizer: Optimizer, configured: list[Options], epochs: int | None, steps: int | None
) -> TimedScheduler | PlateauScheduler:
    """Build a torch-style LR scheduler for one optimizer, wrapped for the training loop.

    The result is a PlateauScheduler if the scheduler is stepped with validation scores, and a TimedScheduler
    if it is stepped once per step or per epoch.

    Args:
        factory: A partial of the scheduler's class or function, with its arguments from the experiment file.
            Those may include labrig's own keys `interval` and `monitor`.
        configured: The initial options, such as `lr`, of each of the optimizer's parameter groups.
        epochs: The run's length in epochs, if that is known. `steps` is the same in steps.
    """
    keywords = dict(factory.keywords)
    # If the scheduler has an argument of the same name as one of labrig's keys, the value is the scheduler's.
    settings = {key: keywords.pop(key, None) for key, _ in LABRIG_KEYS if key not in signature_of(factory)}
    factory = partial(factory.func, *factory.args, **keywords)
    declared_interval = settings.get("interval")
    interval = declared_interval if declared_interval in ("step", "epoch") else default_interval(factory)
    factory = with_length(factory, steps if interval == "step" else epochs)
    replay = SchedulerReplay(factory, configured, optimizer.defaults)
    refuse_swapped_groups(factory, [options["lr"] for options in configured])
    require_rate_for_each_group(factory, [options["lr"] for options in configured])
    if is_stepped_with_scores(replay, declared_interval):
        if declared_interval is None:
            log.info(f"{replay.name} moves on with each validation")
        return PlateauScheduler(replay, settings.get("monitor"))
    if settings.get("monitor"):
        raise OptimizerError(
            f"{replay.name} follows no score; remove `monitor`, or set `interval: validation` if its `step` "
            "takes one"
        )
    return TimedScheduler(replay, interval, declared_interval is None, epochs, steps)


def is_stepped_with_scores(replay: SchedulerReplay, declared_interval: str | None) -> bool:
    """Return whether the scheduler's `step` is to be called with each validation's score.

    The experiment file asks for this with `interval: validation`. That is the default for a
    ReduceLROnPlateau, and for any scheduler with the same method, `step(metrics)`. Raise OptimizerError if
    `step` cannot be called as the interval asks.
    """
    scheduler, name = replay.scheduler, replay.name
    step_parameters = list(inspect.signature(scheduler.step).parameters)
    is_like_plateau = isinstance(scheduler, ReduceLROnPlateau) or step_parameters[:1] == ["metrics"]
    if declared_interval == "validation":
        # Torch's other schedulers have `step(epoch=None)`, and would mistake the score for an epoch.
        if step_parameters[:1] in ([], ["epoch"]):
            raise OptimizerError(f"{name}'s `step` takes no score first; set `interval` to `step` or `epoch`")
        return True
    if is_like_plateau and declared_interval is None:
        return True
    if not can_be_called(scheduler.step):
        if is_like_plateau:
            raise OptimizerError(f"{name} moves on with each validation; remove `interval`")
        raise OptimizerError(
            f"{name}'s `step` needs an argument; if that is a score, set `interval: validation`"
        )
    return False


def require_rate_for_each_group(factory: Factory, group_rates: list[float]) -> None:
    """Raise OptimizerError if OneCycleLR or CyclicLR would give one rate to groups whose rates differ."""
    if not makes_instance_of(factory, OneCycleLR, CyclicLR) or len(set(group_rates)) < 2:
        return
    if not any(isinstance(factory.keywords.get(key), list | tuple) for key in RATE_LIST_ARGUMENTS):
        raise OptimizerError(
            f"{factory.func.__name__} would give every group the same rate, and not {group_rates}; give its "
            "`max_lr` a list, with the parameters in no group first, and then the `parameter_groups`"
        )


def refuse_swapped_groups(factory: Factory, group_rates: list[float]) -> None:
    """Raise OptimizerError if a scheduler's list of rates, such as `max_lr`, contradicts the groups' rates.

    It does if the list gives one group a higher rate than another, although `group_rates` (the
    optimizer's own rates) gives it a lower one. An example is `max_lr: [0.1, 0.01]` for groups with the rates
    0.001 and 0.01.
    """
    for inner_factory in factories_in(factory):
        for key in RATE_LIST_ARGUMENTS:
            listed_rates = inner_factory.keywords.get(key)
            if not isinstance(listed_rates, list | tuple):
                continue
            pairs = combinations(zip(listed_rates, group_rates, strict=False), 2)
            if any((first[0] - second[0]) * (first[1] - second[1]) < 0 for first, second in pairs):
                raise OptimizerError(
                    f"{inner_factory.func.__name__}'s `{key}` of {list(listed_rates)} goes to groups with "
                    f"the rates {group_rates}; list the parameters in no group first, and then the "
                    "`parameter_groups`. If the list is right, give those groups the same rates"
                )
