"""Setting the learning rates of a run's optimizers from their schedules."""

import logging
from functools import partial
from typing import Any, Protocol

from torch.optim import Optimizer

from concern.roles import LearningRate
from experiment.optim.db_learning_rate import BuiltinLearningRate
from experiment.optim.errors import errors_under
from experiment.optim.learning_rates import Schedule, ScheduleDefaults, with_inner_schedules
from experiment.optim.named_schedulers import PlateauScheduler, build_named_scheduler
from experiment.optim.scheduler_replay import Options
from experiment.optim.settings import OptimizerScheduler, OptimizerSettings

log = logging.getLogger("labrig")


class GroupSchedule(Protocol):
    """The one form in which the RateDriver sees a `learning_rate`, however the file wrote it."""

    def move_to(self, epoch: int, step: int) -> None:
        """Go to the update that follows `step` finished ones, in this epoch."""

    def update_group(self, group: dict[str, Any], index: int, configured: Options) -> None:
        """Set the options for that update in the group of this index, which had `configured` at its start."""


class ScaledSchedule:
    """A schedule with `get_learning_rate`, whose one rate is scaled for each parameter group.

    Each group keeps the ratio of its configured rate to `base_lr`.
    """

    def __init__(self, schedule: LearningRate, base_lr: float) -> None:
        self.schedule = schedule
        self.base_lr = base_lr
        innermost_schedule = with_inner_schedules(schedule)[-1]
        self.builtin = innermost_schedule if isinstance(innermost_schedule, BuiltinLearningRate) else None
        self.rate = base_lr
        self.momentum: float | None = None

    def move_to(self, epoch: int, step: int) -> None:
        """Ask the schedule for the rate of the next update, and for its momentum if it cycles that too."""
        self.rate = float(self.schedule.get_learning_rate(epoch, step))
        if self.builtin:
            self.momentum = self.builtin.get_momentum(epoch, step)

    def update_group(self, group: dict[str, Any], index: int, configured: Options) -> None:
        """Give a parameter group its multiple of the current rate, and the current momentum if any."""
        group["lr"] = self.rate * (configured["lr"] / self.base_lr) if self.base_lr else self.rate
        if self.momentum is None:
            return
        if "betas" in group:
            group["betas"] = (self.momentum, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = self.momentum


class RateDriver:
    """Writes into each optimizer's parameter groups what its schedule gives for the next update.

    Args:
        configured: By the optimizer's name, the options of each group before any schedule.
        epochs: The run's length in epochs, if that is known. `steps` is the same in steps.
    """

    def __init__(
        self,
        optimizers: dict[str, Optimizer],
        configured: dict[str, list[Options]],
        settings: OptimizerScheduler,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.optimizers = optimizers
        self.configured = configured
        self.epochs, self.steps = epochs, steps
        # Parts may share a schedule, which keeps the rate that it took from its first optimizer.
        self.base_lr_by_schedule_id: dict[int, float] = {}
        self.schedules = self.build_schedules(settings)
        self.distinct_schedules = list(dict.fromkeys(self.schedules.values()))

    def move_to(self, epoch: int, step: int) -> None:
        """Set the groups of every optimizer for the update that follows `step` finished ones."""
        for schedule in self.distinct_schedules:
            schedule.move_to(epoch, step)
        for name in self.schedules:
            self.update_groups(name)

    def update_groups(self, name: str, first_index: int = 0) -> None:
        """Set the groups of one optimizer from `first_index` on, if the optimizer has a schedule."""
        if schedule := self.schedules.get(name):
            groups, configured = self.optimizers[name].param_groups, self.configured[name]
            for index in range(first_index, min(len(groups), len(configured))):
                schedule.update_group(groups[index], index, configured[index])

    def plateau_schedulers(self) -> dict[str, PlateauScheduler]:
        """Return the schedulers of torch's kind that follow a score, by the names of their optimizers."""
        return {
            name: schedule
            for name, schedule in self.schedules.items()
            if isinstance(schedule, PlateauScheduler)
        }

    def hooks(self) -> list[Any]:
        """Return the schedules that the loop must treat as hooks, since they may follow the validations.

        A schedule that parts share is listed once, so that it sees each validation once.
        """
        hooks_by_id: dict[int, Any] = {}
        for schedule in self.distinct_schedules:
            if isinstance(schedule, ScaledSchedule):
                hooks_by_id |= {id(hook): hook for hook in with_inner_schedules(schedule.schedule)}
        return [*hooks_by_id.values(), *self.plateau_schedulers().values()]

    def build_schedules(self, settings: OptimizerScheduler) -> dict[str, GroupSchedule]:
        """Return each optimizer's schedule by the optimizer's name: that of its part, or the main one."""
        scheduled_parts = {name: part for name, part in settings.parts.items() if part.learning_rate}
        main_names = [name for name in self.optimizers if name not in scheduled_parts]
        schedules: dict[str, GroupSchedule] = {}
        if settings.learning_rate and main_names:
            schedules |= self.build_schedules_of(settings, main_names)
        elif settings.learning_rate:
            log.warning(
                "every optimizer has a schedule of its own, so `scheduler.learning_rate` does nothing"
            )
        for name, part in scheduled_parts.items():
            with errors_under("parts", name):
                schedules |= self.build_schedules_of(part, [name])
        return schedules

    def build_schedules_of(self, settings: OptimizerSettings, names: list[str]) -> dict[str, GroupSchedule]:
        """Return the schedule that the `learning_rate` of these settings gives each named optimizer."""
        learning_rate: Any = settings.learning_rate
        if not isinstance(learning_rate, partial):
            return dict.fromkeys(names, self.build_scaled_schedule(learning_rate, settings, names[0]))
        with errors_under("learning_rate"):
            return {
                name: build_named_scheduler(
                    learning_rate, self.optimizers[name], self.configured[name], self.epochs, self.steps
                )
                for name in names
            }

    def build_scaled_schedule(
        self, schedule: LearningRate, settings: OptimizerSettings, first_name: str
    ) -> ScaledSchedule:
        """Return the ScaledSchedule for a schedule with `get_learning_rate`.

        A built-in schedule first gets what the file left out: the run's length, and the rate of the optimizer
        `first_name`, which is the first that it drives.
        """
        base_lr = float(self.optimizers[first_name].defaults.get("lr") or 0)
        innermost_schedule = with_inner_schedules(schedule)[-1]
        if id(innermost_schedule) in self.base_lr_by_schedule_id:
            base_lr = self.base_lr_by_schedule_id[id(innermost_schedule)]
        elif isinstance(innermost_schedule, Schedule):
            if innermost_schedule.lr is None:
                self.base_lr_by_schedule_id[id(innermost_schedule)] = base_lr
            else:
                warn_of_two_rates(innermost_schedule, getattr(settings.optimizer, "keywords", {}).get("lr"))
            innermost_schedule.bind(ScheduleDefaults(base_lr, self.epochs, self.steps))
        return ScaledSchedule(schedule, base_lr)


def warn_of_two_rates(schedule: Schedule, optimizer_lr: float | None) -> None:
    """Warn if the file gives the optimizer another rate than the schedule, since the schedule's wins."""
    if optimizer_lr not in (None, schedule.lr):
        name = type(schedule).__name__
        log.warning(f"{name}'s own lr of {schedule.lr} is used, not the optimizer's {optimizer_lr}")
