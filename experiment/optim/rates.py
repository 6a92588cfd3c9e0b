"""Setting the learning rates of a run's optimizers from their schedules."""

import logging
from functools import partial
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from concern.roles import LearningRate
from experiment.optim.db_learning_rate import BuiltinLearningRate
from experiment.optim.errors import OptimizerError, errors_under
from experiment.optim.learning_rates import (
    LinearWarmup,
    Schedule,
    ScheduleDefaults,
    WarmupLR,
    with_inner_schedules,
)
from experiment.optim.named_schedulers import PlateauScheduler, build_named_scheduler
from experiment.optim.scheduler_factories import factories_in, makes_instance_of
from experiment.optim.scheduler_replay import Options
from experiment.optim.settings import OptimizerScheduler, OptimizerSettings

log = logging.getLogger("labrig")


class GroupSchedule(Protocol):
    """The interface that RateDriver uses for every kind of `learning_rate` in an experiment file."""

    def move_to(self, epoch: int, step: int) -> None:
        """Advance the schedule to the next update. `step` is the number of finished steps."""

    def update_group(self, group: dict[str, Any], index: int, configured: Options) -> None:
        """Write the schedule's current values, such as `lr`, into one of an optimizer's parameter groups.

        `index` is the group's index in the optimizer, and `configured` has the group's initial options.
        """


class ScaledSchedule:
    """Applies a schedule with `get_learning_rate`, which gives a single rate, to all parameter groups.

    A group gets that rate multiplied by `group's initial lr / base_lr`, so the ratios between groups are
    kept.
    """

    def __init__(self, schedule: LearningRate, base_lr: float) -> None:
        """Wrap a schedule that gives a single rate. Each group's is scaled by its initial lr / `base_lr`."""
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
        """Set a parameter group's `lr`, and its momentum too if the schedule cycles that.

        The schedule's rate is scaled by the ratio of the group's initial rate, in `configured`, to `base_lr`.
        """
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
        configured: By the optimizer's name, the initial options of each parameter group, such as `lr`.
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
        """Build the learning-rate schedule of each optimizer.

        `configured` has each parameter group's initial options, by the optimizer's name. `epochs` and `steps`
        are the run's length, each None if it is unknown.
        """
        self.optimizers = optimizers
        self.configured = configured
        self.epochs, self.steps = epochs, steps
        # Several optimizers may share a schedule, which keeps the base rate that it took from the first.
        self.base_lr_by_schedule_id: dict[int, float] = {}
        self.schedules = self.build_schedules(settings)
        self.distinct_schedules = list(dict.fromkeys(self.schedules.values()))

    def move_to(self, epoch: int, step: int) -> None:
        """Set every optimizer's learning rates for the next update, after `step` finished steps."""
        for schedule in self.distinct_schedules:
            schedule.move_to(epoch, step)
        for name in self.schedules:
            self.update_groups(name)

    def update_groups(self, name: str, first_index: int = 0) -> None:
        """Apply the schedule of the optimizer `name`, if any, to its groups from `first_index` on."""
        if schedule := self.schedules.get(name):
            groups, configured = self.optimizers[name].param_groups, self.configured[name]
            for index in range(first_index, min(len(groups), len(configured))):
                schedule.update_group(groups[index], index, configured[index])

    def plateau_schedulers(self) -> dict[str, PlateauScheduler]:
        """Return the torch-style schedulers that monitor a validation score, by their optimizers' names."""
        return {
            name: schedule
            for name, schedule in self.schedules.items()
            if isinstance(schedule, PlateauScheduler)
        }

    def hooks(self) -> list[Any]:
        """Return the schedules that the loop must treat as hooks, since they may react to validation scores.

        A schedule that several optimizers share is listed once, so that it sees each validation once.
        """
        hooks_by_id: dict[int, Any] = {}
        for schedule in self.distinct_schedules:
            if isinstance(schedule, ScaledSchedule):
                hooks_by_id |= {id(hook): hook for hook in with_inner_schedules(schedule.schedule)}
        return [*hooks_by_id.values(), *self.plateau_schedulers().values()]

    def build_schedules(self, settings: OptimizerScheduler) -> dict[str, GroupSchedule]:
        """Return each optimizer's learning-rate schedule, by the optimizer's name.

        An optimizer uses the `learning_rate` of its entry in `scheduler.parts` if there is one, and otherwise
        the main `scheduler.learning_rate`.
        """
        scheduled_parts = {name: part for name, part in settings.parts.items() if part.learning_rate}
        main_names = [name for name in self.optimizers if name not in scheduled_parts]
        schedules: dict[str, GroupSchedule] = {}
        if settings.learning_rate and main_names:
            schedules |= self.build_schedules_of(settings, main_names)
        elif settings.learning_rate:
            raise OptimizerError(
                "every optimizer has a schedule of its own, so `learning_rate` would do nothing; "
                "remove it, or set it to null"
            )
        for name, part in scheduled_parts.items():
            with errors_under("parts", name):
                schedules |= self.build_schedules_of(part, [name])
        return schedules

    def build_schedules_of(self, settings: OptimizerSettings, names: list[str]) -> dict[str, GroupSchedule]:
        """Build `settings.learning_rate` for the optimizers in `names`, and return the schedules by name.

        A schedule with `get_learning_rate` is shared by those optimizers. A torch-style scheduler, which
        arrives as a partial, is built once for each.
        """
        learning_rate: Any = settings.learning_rate
        warn_of_long_warmup(learning_rate, self.steps)
        if not isinstance(learning_rate, partial):
            return dict.fromkeys(names, self.build_scaled_schedule(learning_rate, settings, names[0]))
        optimizer_lr = getattr(settings.optimizer, "keywords", {}).get("lr")
        max_lr = learning_rate.keywords.get("max_lr")
        if makes_instance_of(learning_rate, OneCycleLR, CyclicLR) and optimizer_lr not in (None, max_lr):
            name = learning_rate.func.__name__
            log.info(f"{name}'s `max_lr` of {max_lr} sets the rate, and not the optimizer's {optimizer_lr}")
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

        A built-in schedule is first given the defaults for what the experiment file left out: the run's
        length, and a starting rate. That rate comes from `first_name`, the first optimizer that uses the
        schedule.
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


def warn_of_long_warmup(schedule: Any, steps: int | None) -> None:
    """Warn if a run of `steps` steps ends during its warm-up.

    That is no error, since a file is often tried for a few steps, and a finished run can be made longer.
    """
    lengths = [factory.keywords.get("num_warmup_steps") for factory in factories_in(schedule)]
    lengths += [
        inner.steps for inner in with_inner_schedules(schedule) if isinstance(inner, LinearWarmup | WarmupLR)
    ]
    for length in lengths:
        if steps and isinstance(length, int) and length >= steps:
            log.warning(
                f"the warm-up has {length} steps and the run only {steps}, so it ends while warming up"
            )


def warn_of_two_rates(schedule: Schedule, optimizer_lr: float | None) -> None:
    """Warn if the experiment sets a different `lr` on the optimizer and on the schedule, whose `lr` wins."""
    if optimizer_lr not in (None, schedule.lr):
        name = type(schedule).__name__
        log.warning(f"{name}'s own lr of {schedule.lr} is used, not the optimizer's {optimizer_lr}")
