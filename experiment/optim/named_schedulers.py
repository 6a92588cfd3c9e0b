"""A scheduler of torch's kind, named directly in the file: torch's own, transformers' or the user's.

It drives a stand-in for the optimizer, and is stepped from its start to the run's position. So no state of it
is saved, a changed file wins on a resume, and a group that joins late is treated as if it had been there.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, pairwise
from typing import Annotated, Any, Literal, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, SequentialLR

from concern.config.slots import Role, Supplied
from experiment.optim.torch_schedulers import LENGTHS
from experiment.optim.trial import OptimizerError
from experiment.run.scores import Scores, find_score

log = logging.getLogger("labrig")

HOME = "torch.optim.lr_scheduler"
LENGTHS_IN_STEPS = ("num_training_steps", "total_steps", "max_steps")
RUN_LENGTHS = (*LENGTHS_IN_STEPS, "T_max", "total_iters")
OTHER_LENGTHS = ("epochs", "steps_per_epoch", "num_stable_steps")  # a run's length would override these
RATES_BY_GROUP = ("max_lr", "base_lr")
OWN_KEYS = (("interval", Literal["step", "epoch"] | None), ("monitor", str | None))
Factor = Callable[[int], float]
# Torch's own annotations of these use names that exist only for type checkers.
ANNOTATIONS = (("lr_lambda", Factor | list[Factor]), ("scale_fn", Factor), ("schedulers", list[LRScheduler]))


class Scheduler(Protocol):
    def step(self) -> None: ...

    def get_last_lr(self) -> list[float]: ...


NamedScheduler = Annotated[
    Callable[..., Scheduler],
    Role("torch_scheduler", home=HOME),
    Supplied(("optimizer",), ANNOTATIONS, unless_given=RUN_LENGTHS, extra=OWN_KEYS, nests=True),
]


class WatchedGroup(dict[str, Any]):
    """A parameter group that notes which of its options the scheduler sets."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(copy.deepcopy(options), params=[torch.zeros(1)])
        self.options = options
        self.driven = {"lr"}

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in self.options:
            self.driven.add(key)


class StandIn(Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class SchedulerRates:
    """Sets one optimizer's rates, and any other option that its scheduler moves.

    Args:
        recipe: The scheduler's class or function, with the file's arguments.
        configured: The options of each group before any schedule. It grows when a group is added.
    """

    def __init__(
        self,
        recipe: partial[Any],
        optimizer: Optimizer,
        configured: list[dict[str, Any]],
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.name = recipe.func.__name__
        self.optimizer, self.configured = optimizer, configured
        keywords = dict(recipe.keywords)
        own = {key: keywords.pop(key, None) for key, _ in OWN_KEYS if key not in parameters_of(recipe)}
        self.recipe = partial(recipe.func, *recipe.args, **keywords)
        self.monitor: str | None = own.get("monitor")
        self.interval = own.get("interval") or natural_interval(self.recipe)
        self.length = steps if self.interval == "step" else epochs
        self.record: dict[str, Any] = {"metric": None, "mode": None, "scores": []}  # of the validations
        self.wanted = 0
        self.restart()
        self.follows_scores = "metrics" in inspect.signature(self.scheduler.step).parameters
        if self.follows_scores and own.get("interval"):
            raise OptimizerError(f"{self.name} moves on with each validation; remove `interval`")
        if self.monitor and not self.follows_scores:
            raise OptimizerError(f"{self.name} follows no score; remove `monitor`")
        self.end = self.scheduler.total_steps if isinstance(self.scheduler, OneCycleLR) else None
        if self.end and self.length and self.end != self.length:
            log.warning(
                f"{self.name}'s cycle has {self.end} {self.interval}s, but the run has {self.length}; "
                "leave out its `total_steps`, `epochs` and `steps_per_epoch` to make them agree"
            )
        if self.interval == "epoch" and not (own.get("interval") or self.follows_scores):
            self.warn_if_meant_by_step(epochs or 1)
        self.warn_of_swapped_groups()

    def warn_of_swapped_groups(self) -> None:
        rates = [group["lr"] for group in self.configured]
        for recipe in recipes_in(self.recipe):
            for key in RATES_BY_GROUP:
                given = recipe.keywords.get(key)
                if not isinstance(given, list | tuple):
                    continue
                pairs = combinations(zip(given, rates, strict=False), 2)
                if any((one[0] - other[0]) * (one[1] - other[1]) < 0 for one, other in pairs):
                    log.warning(
                        f"{recipe.func.__name__}'s `{key}` of {list(given)} goes to groups with the rates "
                        f"{rates}; list the parameters in no group first, and then the `parameter_groups`"
                    )

    def warn_if_meant_by_step(self, epochs: int) -> None:
        spans = [1]  # in a run of one epoch it is never stepped
        for recipe in recipes_in(self.recipe):
            spans += [
                recipe.keywords.get(key, 0) - 1 for key in LENGTHS if is_whole(recipe.keywords.get(key))
            ]
            spans += filter(is_whole, recipe.keywords.get("milestones") or ())
        if max(spans) >= epochs:
            log.warning(
                f"{self.name} is stepped once an epoch, so the run may end before it has run its course; "
                "set `interval` to `step`, or to `epoch` if that is meant"
            )

    def restart(self) -> None:
        self.groups = [WatchedGroup(options) for options in self.configured]
        stand_in = StandIn(list(self.groups), dict(self.optimizer.defaults))
        recipe = with_mode(self.recipe, self.record["mode"]) if self.record["mode"] else self.recipe
        try:
            self.scheduler = create(recipe, stand_in, self.length)
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:
            raise OptimizerError(f"{self.name}: {str(error).rstrip('.')}; change its arguments") from error
        if not callable(getattr(self.scheduler, "step", None)):
            kind = type(self.scheduler).__name__
            raise OptimizerError(f"{self.name} returned {kind}; it must return a scheduler")
        stand_in.step()  # or torch warns that the order of the calls is wrong
        self.taken = 0  # of the `wanted` calls of its `step`

    def move_to(self, epoch: int, step: int) -> None:
        if self.follows_scores:
            self.wanted = len(self.record["scores"])
        else:
            self.wanted = step if self.interval == "step" else epoch
        if self.end:
            self.wanted = min(self.wanted, self.end - 1)  # OneCycleLR refuses to go past its end
        self.set_groups(self.optimizer, 0)

    def set_groups(self, optimizer: Optimizer, first: int) -> None:
        if len(self.groups) != len(self.configured):
            self.restart()
        while self.taken < self.wanted:
            if self.follows_scores:
                self.scheduler.step(self.record["scores"][self.taken])
            else:
                self.scheduler.step()
            self.taken += 1
        for group, scheduled in zip(optimizer.param_groups[first:], self.groups[first:], strict=False):
            for key in scheduled.driven:
                group[key] = scheduled[key]

    def after_validation(self, trainer: Any, scores: Scores) -> None:
        best = trainer.settings.model_saver.best
        loader, name = find_score(self.monitor or best.metric, scores)
        metric = f"{loader}/{name}"
        mode = best.mode if metric == best.metric else best.direction_of(name)
        if (metric, mode) != (self.record["metric"], self.record["mode"]):
            afresh = "; it starts afresh" if self.record["scores"] else ""
            self.record = {"metric": metric, "mode": mode, "scores": []}
            self.restart()
            direction = "highest" if getattr(self.scheduler, "mode", mode) == "max" else "lowest"
            log.info(f"{self.name} follows the {direction} {metric}{afresh}")
        self.record["scores"].append(float(scores[loader][name]))

    def restore(self, record: dict[str, Any]) -> None:
        self.record = record
        self.restart()


def create(recipe: partial[Any], optimizer: Optimizer, length: int | None) -> Any:
    """The scheduler, and those inside it, each with the length that it will run for."""
    keywords = dict(recipe.keywords)
    for key, value in recipe.keywords.items():
        if is_recipe(value):
            keywords[key] = create(value, optimizer, length)
        elif isinstance(value, list | tuple) and any(map(is_recipe, value)):
            lengths = phase_lengths(recipe, length)
            keywords[key] = [
                create(one, optimizer, lengths.get(index, length)) for index, one in enumerate(value)
            ]
    for key, parameter in parameters_of(recipe).items():
        if key not in RUN_LENGTHS or keywords.get(key) is not None:
            continue
        if parameter.default is parameter.empty:
            if not length:
                raise OptimizerError(f"the run's length is unknown; give {recipe.func.__name__} its `{key}`")
            keywords[key] = length
        elif parameter.default is None and not any(
            keywords.get(other) is not None for other in OTHER_LENGTHS
        ):
            keywords[key] = length
    return recipe.func(*recipe.args, optimizer=optimizer, **keywords)


def phase_lengths(recipe: partial[Any], length: int | None) -> dict[int, int | None]:
    """In a SequentialLR, each scheduler runs only from one milestone to the next."""
    if not is_kind(recipe, SequentialLR):
        return {}
    bounds: list[Any] = [0, *recipe.keywords.get("milestones", ()), length]
    return {index: end and max(end - start, 1) for index, (start, end) in enumerate(pairwise(bounds))}


def with_mode(recipe: partial[Any], mode: str) -> partial[Any]:
    """Unless the file gives one. Torch's default is `min`, which would be wrong for an accuracy."""
    parameters = parameters_of(recipe)
    if (key := "scheduler_specific_kwargs") in parameters:  # of transformers.get_scheduler
        return partial(recipe, **{key: {"mode": mode} | (recipe.keywords.get(key) or {})})
    if "mode" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return partial(recipe, mode=recipe.keywords.get("mode", mode))
    return recipe


def natural_interval(recipe: partial[Any]) -> Literal["step", "epoch"]:
    for one in recipes_in(recipe):
        if (
            is_kind(one, OneCycleLR, CyclicLR)
            or one.func.__module__.startswith("transformers.")
            or parameters_of(one).keys() & LENGTHS_IN_STEPS
        ):
            return "step"
    return "epoch"


def recipes_in(value: Any) -> Iterator[partial[Any]]:
    if is_recipe(value):
        yield value
        value = list(value.keywords.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from recipes_in(inner)


def is_recipe(value: Any) -> bool:
    """Whether it is a scheduler that waits for its optimizer. A LambdaLR's function may be a partial too."""
    if not isinstance(value, partial):
        return False
    return hasattr(value.func, "get_last_lr") or "optimizer" in parameters_of(value)


def is_kind(recipe: partial[Any], *kinds: type) -> bool:
    return inspect.isclass(recipe.func) and issubclass(recipe.func, kinds)


def is_whole(value: Any) -> bool:
    return isinstance(value, int)


def parameters_of(recipe: partial[Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(recipe.func).parameters)
