"""Running a torch-style LR scheduler on a dummy optimizer, and copying its results to the real one.

The scheduler is stepped from its start to the run's current position. So its state need not be saved, edits
to the experiment file take effect on a resume, and a parameter group that is added later is scheduled as if
it had been there from the start.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from experiment.optim.errors import OptimizerError
from experiment.optim.scheduler_factories import Factory, Interval, create_scheduler, factories_in

log = logging.getLogger("labrig")

Options = dict[str, Any]  # These are a parameter group's entries other than `params`, such as `lr`.
# People give these arguments of torch's schedulers in steps as well as in epochs.
PERIOD_ARGUMENTS = ("T_max", "T_0", "total_iters", "step_size")


class StandInGroup(dict[str, Any]):
    """A dummy parameter group with a copy of a real group's options.

    It records in `scheduled_keys` which options a scheduler sets, so that only those are copied back.
    """

    def __init__(self, options: Options) -> None:
        """Make a parameter group with a copy of a real group's `options` and one dummy parameter."""
        super().__init__(copy.deepcopy(options), params=[torch.zeros(1)])
        self.options = options
        self.scheduled_keys = {"lr"}

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in self.options:
            self.scheduled_keys.add(key)


class StandInOptimizer(Optimizer):
    """An optimizer that only holds parameter groups for a scheduler to change."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class SchedulerReplay:
    """Computes the options, such as `lr`, that a torch-style scheduler sets after any number of steps.

    It steps the scheduler on a dummy optimizer, and rebuilds the scheduler when it must go backwards.

    Args:
        factory: A partial that creates the scheduler when it is given `optimizer`.
        configured: The initial options of each real parameter group. The list grows when a group is added.
        defaults: The `defaults` of the real optimizer.
    """

    def __init__(self, factory: Factory, configured: list[Options], defaults: Options) -> None:
        """Build a torch-style scheduler with `factory`, on a dummy optimizer that mirrors the real one.

        `configured` has each real parameter group's initial options, and `defaults` are the real optimizer's.
        """
        self.name = factory.func.__name__
        self.configured = configured
        self.defaults = defaults
        self.wanted_count = 0
        self.scores: Sequence[float | None] | None = None
        self.restart(factory)

    def restart(self, factory: Factory) -> None:
        """Rebuild the scheduler at step 0, on a new dummy optimizer with the real groups' initial options."""
        self.factory = factory
        self.groups = [StandInGroup(options) for options in self.configured]
        self.optimizer = optimizer = StandInOptimizer(list(self.groups), dict(self.defaults))
        try:
            self.scheduler = create_scheduler(factory, optimizer)
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:
            raise OptimizerError(f"{self.name}: {str(error).rstrip('.')}; change its arguments") from error
        if not callable(getattr(self.scheduler, "step", None)):
            kind = type(self.scheduler).__name__
            raise OptimizerError(f"{self.name} returned {kind}; it must return a scheduler")
        optimizer.step()  # Without this, torch warns that the scheduler is stepped before the optimizer.
        self.step_count = 0
        self.cycle_length = self.scheduler.total_steps if isinstance(self.scheduler, OneCycleLR) else None

    def seek(self, step_count: int, scores: Sequence[float | None] | None = None) -> None:
        """Set how many times the scheduler should have been stepped. The next call of `group` steps it.

        For a plateau scheduler, `scores` has the validation score to pass to each call of `step`. A None
        among them replaces the scheduler by a new one, which starts from the rates reached so far.
        """
        if self.cycle_length:
            step_count = min(step_count, self.cycle_length - 1)  # OneCycleLR refuses to go past its end.
        self.wanted_count = step_count
        self.scores = scores

    def group(self, index: int) -> StandInGroup:
        """Step the scheduler to the count that `seek` set, and return the dummy parameter group `index`."""
        # A scheduler can neither accept a new parameter group nor step backwards, so it is rebuilt.
        if len(self.groups) != len(self.configured) or self.step_count > self.wanted_count:
            self.restart(self.factory)
        while self.step_count < self.wanted_count:
            if self.scores is None:
                self.scheduler.step()
            elif self.scores[self.step_count] is None:
                self.scheduler = create_scheduler(self.factory, self.optimizer)
            else:
                self.scheduler.step(self.scores[self.step_count])
            self.step_count += 1
        return self.groups[index]


class ReplayedSchedule:
    """The base of the schedules that take each parameter group's options from a SchedulerReplay."""

    def __init__(self, replay: SchedulerReplay) -> None:
        self.replay = replay
        self.name = replay.name

    def update_group(self, group: dict[str, Any], index: int, configured: Options) -> None:
        """Copy the rate, and any other option that the scheduler sets, into the real group of this index."""
        stand_in = self.replay.group(index)
        for key in stand_in.scheduled_keys:
            group[key] = stand_in[key]


class TimedScheduler(ReplayedSchedule):
    """Drives a torch-style LR scheduler that is stepped once per training step or once per epoch.

    Args:
        is_default: True if the experiment file did not set `interval`. The default in use is then logged.
        epochs: The run's length in epochs, if that is known. `steps` is the same in steps.
    """

    def __init__(
        self,
        replay: SchedulerReplay,
        interval: Interval,
        is_default: bool,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        """Store how often a torch scheduler is stepped, and warn if that does not suit the run's length.

        `is_default` is true if the user did not set `interval`. `epochs` and `steps` are the run's length,
        each None if it is unknown.
        """
        super().__init__(replay)
        self.interval = interval
        if is_default:
            log.info(f"{self.name} moves on with each {interval}; set its `interval` if that is not meant")
        run_length = steps if interval == "step" else epochs
        if replay.cycle_length and interval == "step" and epochs and steps:
            self.require_fitting_steps_per_epoch(epochs, steps)
        if replay.cycle_length and run_length and replay.cycle_length != run_length:
            log.warning(
                f"{self.name}'s cycle has {replay.cycle_length} {interval}s, but the run has {run_length}; "
                "leave out its `total_steps`, `epochs` and `steps_per_epoch` to make them agree"
            )
        if not (is_default and interval == "epoch"):
            return
        # Any other long period may be meant in epochs, in a run that was shortened for a test.
        if steps and steps > (epochs or 1) and replay.factory.keywords.get("T_max") == steps:
            raise OptimizerError(
                f"{self.name} is stepped once an epoch, but its `T_max` is the run's {steps} steps; "
                "set `interval` to `step`, or to `epoch` if that is meant"
            )
        if event := next(self.unreached_events(epochs or 1), None):
            log.warning(
                f"{self.name} is stepped once an epoch, so the run {'ends' if epochs else 'may end'} before "
                f"{event}; set `interval` to `step`, or to `epoch` if that is meant"
            )

    def require_fitting_steps_per_epoch(self, epochs: int, steps: int) -> None:
        """Raise OptimizerError if a cycle that is meant to last the run's epochs counts them far too long.

        A run that was merely shortened passes: it has fewer epochs, or lacks only a part of the last one.
        """
        keywords = self.replay.factory.keywords
        declared = keywords.get("steps_per_epoch")
        if not declared or keywords.get("total_steps") or keywords.get("epochs") != epochs or epochs == 1:
            return
        if (declared - 1) * epochs >= 2 * steps:  # A count that is rounded up is one too large.
            raise OptimizerError(
                f"{self.name} has a `steps_per_epoch` of {declared}, but the run's {epochs} epochs have only "
                f"{steps} steps in all, so most of the cycle would never come. A step is an update, not a "
                "sample or an accumulated batch. Leave out `epochs` and `steps_per_epoch` to fit the cycle "
                f"to the run, or give `total_steps: {declared * epochs}` if that length is meant"
            )

    def unreached_events(self, epochs: int) -> Iterator[str]:
        """Yield a phrase for each period or milestone of the scheduler that lies beyond `epochs` epochs.

        The phrases, such as "its `T_max` of 1000", complete the warning "the run ends before …". Such a
        number was probably meant in steps.
        """
        for factory in factories_in(self.replay.factory):
            for key in PERIOD_ARGUMENTS:
                if isinstance(period := factory.keywords.get(key), int) and period > epochs:
                    yield f"its `{key}` of {period}"
            for milestone in factory.keywords.get("milestones") or ():
                if isinstance(milestone, int) and milestone >= epochs:
                    yield f"its milestone {milestone}"
        if epochs == 1:
            yield "it has moved at all"

    def move_to(self, epoch: int, step: int) -> None:
        """Advance the scheduler to the next update. `step` is the number of finished steps."""
        self.replay.seek(step if self.interval == "step" else epoch)
