"""Schedulers of torch.optim.lr_scheduler, in the syntax of DB (the DBNet authors' project)."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from concern.config.markers import Objection
from concern.errors import suggest
from experiment.optim.learning_rates import Schedule, ScheduleDefaults
from experiment.optim.scheduler_factories import default_interval, with_length
from experiment.optim.scheduler_replay import SchedulerReplay, StandInGroup, TimedScheduler


@dataclass(kw_only=True)
class BuiltinLearningRate(Schedule):
    """One of torch's schedulers.

    Args:
        klass: Its name in torch.optim.lr_scheduler.
        args: Its positional arguments after the optimizer.
        kwargs: Its keyword arguments.
        interval: Whether it is stepped once per `step` or per `epoch`; by default as torch intends.
    """

    klass: str
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    interval: Literal["step", "epoch"] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection unless `klass` is a scheduler of torch that takes the given arguments."""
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
        """Build torch's scheduler, once the optimizer's learning rate and the run's length are known.

        The scheduler acts on a single dummy parameter group, from which `get_learning_rate` reads the rate.
        That group starts at `lr`, or at the optimizer's rate if the file gives no `lr`.
        """
        super().bind(defaults)
        scheduler_class = getattr(torch.optim.lr_scheduler, self.klass)
        arguments = inspect.signature(scheduler_class).bind(None, *self.args, **self.kwargs).arguments
        arguments.pop("optimizer", None)
        if not arguments.keys() & {"total_steps", "steps_per_epoch"}:
            arguments.pop(
                "epochs", None
            )  # OneCycleLR cannot use `epochs` alone, so it gets the run's length.
        factory = partial(scheduler_class, **arguments)
        interval = self.interval or default_interval(factory)
        factory = with_length(factory, defaults.steps if interval == "step" else defaults.epochs)
        options = {"lr": self.lr or 0.0, "momentum": 0}
        replay = SchedulerReplay(factory, [options], options)
        if self.interval is None and replay.cycle_length and replay.cycle_length == defaults.epochs:
            interval = "step" if defaults.epochs == defaults.steps else "epoch"
        self.scheduler = TimedScheduler(
            replay, interval, self.interval is None, defaults.epochs, defaults.steps
        )

    def group_at(self, epoch: int, step: int) -> StandInGroup:
        """Advance torch's scheduler to this epoch and step, and return the dummy parameter group it sets."""
        self.scheduler.move_to(epoch, step)
        return self.scheduler.replay.group(0)

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return self.group_at(epoch, step)["lr"]

    def get_momentum(self, epoch: int, step: int) -> float | None:
        """Return the momentum for this position if the scheduler cycles it, as OneCycleLR does, else None."""
        group = self.group_at(epoch, step)
        return group["momentum"] if "momentum" in group.scheduled_keys else None


class BuitlinLearningRate(BuiltinLearningRate):
    """BuiltinLearningRate, under the misspelt name that DB (the DBNet authors' project) uses."""
