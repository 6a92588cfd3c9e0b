"""The schedulers of torch.optim.lr_scheduler as learning-rate schedules."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from concern.config.slots import Objection
from concern.errors import suggest
from experiment.optim.learning_rates import Schedule, ScheduleDefaults
from experiment.optim.trial import OptimizerError

log = logging.getLogger("labrig")

BY_STEP = ("OneCycleLR", "CyclicLR")
LENGTHS = ("T_max", "T_0", "total_iters", "step_size")  # of the others, which people use by either clock


@dataclass(kw_only=True)
class BuiltinLearningRate(Schedule):
    """One of torch's schedulers.

    Args:
        klass: Its name in torch.optim.lr_scheduler.
        args: Its arguments after the optimizer.
        kwargs: Its arguments by name.
        interval: Whether it moves on with each `step` or `epoch`; by default as torch means it to.
    """

    klass: str
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    interval: Literal["step", "epoch"] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        name, module = arguments["klass"], torch.optim.lr_scheduler
        if name == "ReduceLROnPlateau":
            yield Objection(
                "klass", "that scheduler needs scores, not epochs", "use `class: ReduceOnPlateau`"
            )
        elif name not in module.__all__:
            yield Objection("klass", f"torch has no scheduler `{name}`", suggest(name, module.__all__))
        else:
            signature = inspect.signature(getattr(module, name))
            try:
                signature.bind(None, *arguments.get("args", ()), **arguments.get("kwargs", {}))
            except TypeError as error:
                yield Objection(
                    "klass", f"{name}: {error}", "it takes " + ", ".join([*signature.parameters][1:])
                )

    def bind(self, defaults: ScheduleDefaults) -> None:
        super().bind(defaults)
        self.kind = getattr(torch.optim.lr_scheduler, self.klass)
        self.arguments = inspect.signature(self.kind).bind(None, *self.args, **self.kwargs).arguments
        del self.arguments["optimizer"]
        if self.klass == "OneCycleLR" and not self.arguments.keys() & {"total_steps", "steps_per_epoch"}:
            self.arguments.pop("epochs", None)
            length = defaults.epochs if self.interval == "epoch" else defaults.steps
            self.arguments["total_steps"] = self.length(None, length, "total_steps")
        self.restart()
        self.cycle = getattr(self.scheduler, "total_steps", None)  # OneCycleLR refuses to go past it
        if self.interval is None:
            self.interval = self.natural_interval(defaults)
        length = defaults.steps if self.interval == "step" else defaults.epochs
        if self.cycle and length and self.cycle != length:
            log.warning(
                f"OneCycleLR's cycle has {self.cycle} {self.interval}s, but the run has {length}; "
                "leave out its `total_steps`, `epochs` and `steps_per_epoch` to make them agree"
            )

    def natural_interval(self, defaults: ScheduleDefaults) -> Literal["step", "epoch"]:
        epochs, steps = defaults.epochs or 0, defaults.steps or 0
        if self.klass in BY_STEP:
            return "epoch" if self.cycle == epochs != steps else "step"
        for key in LENGTHS:
            if isinstance(length := self.arguments.get(key), int) and length > epochs and steps > epochs:
                log.warning(
                    f"{self.klass} is stepped once an epoch, so the run ends before its `{key}` of {length}; "
                    "set `interval` to `step`, or to `epoch` if that is meant"
                )
        return "epoch"

    def restart(self) -> None:
        """Torch's schedulers can only step forward, so one drives a dummy optimizer."""
        dummy = torch.optim.SGD([torch.zeros(1)], lr=self.lr or 0.0)
        try:
            self.scheduler = self.kind(dummy, **self.arguments)
        except (ValueError, TypeError, KeyError) as error:
            raise OptimizerError(f"{self.klass}: {error}; change its `kwargs`") from None
        dummy.step()  # or torch warns that the order of the calls is wrong

    def group_at(self, epoch: int, step: int) -> dict[str, Any]:
        wanted = step if self.interval == "step" else epoch
        if self.cycle:
            wanted = min(wanted, self.cycle - 1)
        if wanted < self.scheduler.last_epoch:
            self.restart()
        while self.scheduler.last_epoch < wanted:
            self.scheduler.step()
        return self.scheduler.optimizer.param_groups[0]

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return self.group_at(epoch, step)["lr"]

    def get_momentum(self, epoch: int, step: int) -> float | None:
        """OneCycleLR and CyclicLR move the momentum against the rate, unless told not to."""
        if not getattr(self.scheduler, "cycle_momentum", False):
            return None
        return self.group_at(epoch, step)["momentum"]


class BuitlinLearningRate(BuiltinLearningRate):
    """BuiltinLearningRate, as DB spells it."""
