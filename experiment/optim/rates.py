"""Which schedule sets the rates of which optimizer."""

import logging
from functools import partial
from typing import Any, Protocol

from torch.optim import Optimizer

from concern.roles import LearningRate
from experiment.optim.learning_rates import Schedule, ScheduleDefaults, bind, nested
from experiment.optim.named_schedulers import SchedulerRates
from experiment.optim.settings import OptimizerScheduler
from experiment.optim.trial import located

log = logging.getLogger("labrig")

Options = list[dict[str, Any]]  # of each group of an optimizer, before any schedule


class Rates(Protocol):
    def move_to(self, epoch: int, step: int) -> None:
        """Set every group for the step at this position."""

    def set_groups(self, optimizer: Optimizer, first: int) -> None:
        """Set the groups from this index on, which were added since."""


class ScaledRates:
    """A schedule gives one rate, and each group keeps the ratio of its own to `base_lr`."""

    def __init__(self, schedule: LearningRate, base_lr: float, configured: dict[Optimizer, Options]) -> None:
        self.schedule, self.base_lr, self.configured = schedule, base_lr, configured
        self.cycle: Any = next((one for one in nested(schedule) if hasattr(one, "get_momentum")), None)

    def move_to(self, epoch: int, step: int) -> None:
        self.rate = float(self.schedule.get_learning_rate(epoch, step))
        self.momentum = self.cycle.get_momentum(epoch, step) if self.cycle else None
        for optimizer in self.configured:
            self.set_groups(optimizer, 0)

    def set_groups(self, optimizer: Optimizer, first: int) -> None:
        groups, configured = optimizer.param_groups, self.configured[optimizer]
        for index in range(first, min(len(groups), len(configured))):
            group = groups[index]
            group["lr"] = self.rate * (configured[index]["lr"] / self.base_lr) if self.base_lr else self.rate
            if self.momentum is not None and "betas" in group:
                group["betas"] = (self.momentum, *group["betas"][1:])
            elif self.momentum is not None and "momentum" in group:
                group["momentum"] = self.momentum


def rates_by_name(
    optimizers: dict[str, Optimizer],
    configured: dict[str, Options],
    scheduler: OptimizerScheduler,
    epochs: int | None,
    steps: int | None,
) -> dict[str, Rates]:
    """An optimizer follows the schedule of its part, or else the main one."""
    own = {name: part for name, part in scheduler.parts.items() if part.learning_rate}
    others = [name for name in optimizers if name not in own]
    if scheduler.learning_rate and not others:
        log.warning("every optimizer has a schedule of its own, so `scheduler.learning_rate` does nothing")
    followers = [(scheduler, others, ()), *((part, [name], ("parts", name)) for name, part in own.items())]
    rates: dict[str, Rates] = {}
    lent: dict[int, float] = {}  # the rate that a schedule took from its first optimizer; parts may share one
    for settings, names, keys in followers:
        schedule: Any = settings.learning_rate
        if isinstance(schedule, partial):
            with located(*keys, "learning_rate"):
                for name in names:
                    rates[name] = SchedulerRates(schedule, optimizers[name], configured[name], epochs, steps)
        elif schedule and names:
            base_lr = float(optimizers[names[0]].defaults.get("lr") or 0)
            innermost = nested(schedule)[-1]
            if isinstance(innermost, Schedule) and innermost.lr is None:
                lent[id(innermost)] = base_lr
            elif id(innermost) not in lent:
                warn_of_two_rates(innermost, getattr(settings.optimizer, "keywords", {}).get("lr"))
            base_lr = lent.get(id(innermost), base_lr)
            with located(*keys):
                bind(schedule, ScheduleDefaults(base_lr, epochs, steps))
            scaled = ScaledRates(schedule, base_lr, {optimizers[name]: configured[name] for name in names})
            rates |= dict.fromkeys(names, scaled)
    return rates


def warn_of_two_rates(schedule: LearningRate, given: float | None) -> None:
    if isinstance(schedule, Schedule) and given not in (None, schedule.lr):
        name = type(schedule).__name__
        log.warning(f"{name}'s own lr of {schedule.lr} is used, not the optimizer's {given}")
