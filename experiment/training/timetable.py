"""Which duties are due after a step: `log`, `plot`, `validate` and `save`."""

import math
from time import monotonic

from concern.errors import InputError
from concern.interval import Interval
from experiment.distributed.group import Group
from experiment.run.progress import Progress
from experiment.training.length import RunLength


class Timetable:
    """Lists in `progress.pending` the duties that are due.

    Unless an interval goes by the clock, that depends on the position in the run alone.

    Args:
        intervals: The interval of each duty that the run has. With None, a duty is due only at the end.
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
        self.progress = progress
        self.length = length
        self.group = group
        self.epochs_done = length.epochs_done(progress)
        self.last_done = dict.fromkeys(intervals, monotonic())
        self.uses_clock = any(interval and interval.unit == "second" for interval in intervals.values())
        periodic = [interval for interval in intervals.values() if interval]
        for interval in periodic:
            require_length(interval, length)
        # Before the last step, a duty can be due only at a multiple of this.
        self.stride = math.gcd(*(int(every.amount) if every.unit == "step" else 1 for every in periodic))

    def fit_resumed_duties(self) -> None:
        """Fit a checkpoint's pending duties to the current file, whose duties and length may be others."""
        progress = self.progress
        progress.pending = [duty for duty in progress.pending if duty in self.intervals]
        lacks_last_validation = self.length.is_over(progress) and progress.validated_step != progress.step
        if lacks_last_validation and "validate" in self.intervals and "validate" not in progress.pending:
            progress.pending.append("validate")

    def add_due_duties(self) -> None:
        """List the duties that are due after the step that has just been taken."""
        is_last = self.length.is_over(self.progress)
        if self.progress.step % self.stride and not is_last:
            return
        epochs_before, self.epochs_done = self.epochs_done, self.length.epochs_done(self.progress)
        due = [duty for duty in self.intervals if self.is_due(duty, epochs_before, is_last)]
        if self.uses_clock:  # The processes' clocks differ, so the main one decides.
            due = self.group.run_on_main(lambda: due)
        self.progress.pending = due

    def is_due(self, duty: str, epochs_before: float, is_last: bool) -> bool:
        """Return whether a duty is due after this step, before which `epochs_before` epochs were done."""
        if is_last and duty != "save":  # `final` is saved in any case.
            return True
        interval, step = self.intervals[duty], self.progress.step
        if interval is None or (duty == "validate" and step <= self.validate_after):
            return False
        if interval.unit == "step":
            return step % interval.amount == 0
        if interval.unit == "epoch":
            return whole_intervals(self.epochs_done, interval) > whole_intervals(epochs_before, interval)
        if interval.unit == "time":  # as in `20 times`
            assert self.length.steps
            times = int(interval.amount)
            return step * times // self.length.steps > (step - 1) * times // self.length.steps
        return monotonic() - self.last_done[duty] >= interval.amount

    def mark_done(self, duty: str) -> None:
        """Take a duty off the list. Its clock restarts now, so even a slow duty leaves time to train."""
        if duty in self.progress.pending:
            self.progress.pending.remove(duty)
            self.last_done[duty] = monotonic()


def whole_intervals(epochs: float, interval: Interval) -> int:
    """Return how many whole intervals fit into this many epochs, allowing for rounding."""
    return math.floor(epochs / interval.amount + 1e-9)


def require_length(interval: Interval, length: RunLength) -> None:
    """Raise an InputError if an interval needs a length, of the run or of an epoch, that is unknown."""
    if interval.unit == "time" and length.steps is None:
        raise InputError(f"`{interval.amount:g} times` needs the run's length; give `train.steps`")
    if interval.unit == "epoch" and interval.amount % 1 and length.samples_in_epoch is None:
        raise InputError(
            f"`{interval.amount:g} epoch` needs the dataset's length; give the interval in steps"
        )
