"""Which tasks are due after a step: `log`, `plot`, `validate` and `save`."""

import math
from time import monotonic

from concern.errors import InputError
from concern.interval import Interval
from experiment.distributed.group import Group
from experiment.run.progress import Progress
from experiment.training.length import RunLength


class Timetable:
    """Keeps `progress.pending`. Except by the clock, what is due depends on the position alone.

    Args:
        intervals: Of each task that the run has. A task with None is due only after the last step.
        validate_after: No validation is due up to this step, unless it is the last.
    """

    def __init__(
        self,
        intervals: dict[str, Interval | None],
        validate_after: int,
        progress: Progress,
        length: RunLength,
        group: Group,
    ) -> None:
        self.intervals = intervals
        self.validate_after = validate_after
        self.progress, self.length, self.group = progress, length, group
        self.epochs_done = length.epochs_done(progress)
        self.last_done = dict.fromkeys(intervals, monotonic())
        self.uses_clock = any(interval and interval.unit == "second" for interval in intervals.values())
        given = [interval for interval in intervals.values() if interval]
        for interval in given:
            require_length(interval, length)
        # Before the last step, a task can be due only at a multiple of this.
        self.stride = math.gcd(*(int(one.amount) if one.unit == "step" else 1 for one in given))

    def add_due_tasks(self) -> None:
        is_last = self.length.is_over(self.progress)
        if self.progress.step % self.stride and not is_last:
            return
        epochs_before, self.epochs_done = self.epochs_done, self.length.epochs_done(self.progress)
        due = [task for task in self.intervals if self.is_due(task, epochs_before, is_last)]
        if self.uses_clock:  # the processes' clocks differ
            due = self.group.run_on_main(lambda: due)
        self.progress.pending = due

    def is_due(self, task: str, epochs_before: float, is_last: bool) -> bool:
        if is_last and task != "save":  # `final` is saved in any case
            return True
        interval, step = self.intervals[task], self.progress.step
        if interval is None or (task == "validate" and step <= self.validate_after):
            return False
        if interval.unit == "step":
            return step % interval.amount == 0
        if interval.unit == "epoch":
            return whole_intervals(self.epochs_done, interval) > whole_intervals(epochs_before, interval)
        if interval.unit == "time":  # as in `20 times`
            assert self.length.steps
            times = int(interval.amount)
            return step * times // self.length.steps > (step - 1) * times // self.length.steps
        return monotonic() - self.last_done[task] >= interval.amount

    def mark_done(self, task: str) -> None:
        """The clock restarts here, so even a task longer than its interval leaves time to train."""
        if task in self.progress.pending:
            self.progress.pending.remove(task)
            self.last_done[task] = monotonic()


def whole_intervals(epochs: float, interval: Interval) -> int:
    return math.floor(epochs / interval.amount + 1e-9)


def require_length(interval: Interval, length: RunLength) -> None:
    if interval.unit == "time" and length.steps is None:
        raise InputError(f"`{interval.amount:g} times` needs the run's length; give `train.steps`")
    if interval.unit == "epoch" and interval.amount % 1 and length.samples_in_epoch is None:
        raise InputError(
            f"`{interval.amount:g} epoch` needs the dataset's length; give the interval in steps"
        )
