"""Deciding which periodic actions are due after a step: `log`, `plot`, `validate` and `save`."""

import math
from time import monotonic

from concern.errors import InputError
from concern.interval import Interval
from experiment.distributed.group import Group
from experiment.run.progress import Progress
from experiment.training.length import RunLength


class Timetable:
    """Lists in `progress.pending` the periodic actions that are due: `log`, `plot`, `validate` and `save`.

    What is due depends only on the position in the run, unless an interval is given in wall-clock time.

    Args:
        intervals: The interval of each periodic action in this run, by name. With None, the action is due
            only at the end.
        validate_after: No validation is due up to and including this step, unless the run ends there.
    """

    def __init__(
        self,
        intervals: dict[str, Interval | None],
        validate_after: int,
        progress: Progress,
        length: RunLength,
        group: Group,
    ) -> None:
        """Prepare to schedule periodic actions, such as `log` and `save`, at their `intervals`.

        No validation is due up to the step `validate_after`, unless the run ends there.
        """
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
        # Before the last step, an action can be due only at a step that is a multiple of this.
        self.stride = math.gcd(*(int(every.amount) if every.unit == "step" else 1 for every in periodic))

    def fit_resumed_actions(self) -> None:
        """On a resume, adapt the checkpoint's pending periodic actions to the current experiment file.

        Drop the actions that the run no longer has. If the run is already at its end, as when it has been
        shortened, add the validation that must follow the last step.
        """
        progress = self.progress
        progress.pending = [action for action in progress.pending if action in self.intervals]
        lacks_last_validation = self.length.is_over(progress) and progress.validated_step != progress.step
        if lacks_last_validation and "validate" in self.intervals and "validate" not in progress.pending:
            progress.pending.append("validate")

    def add_due_actions(self) -> None:
        """Add to `progress.pending` the periodic actions that are due after the step that has just run."""
        is_last = self.length.is_over(self.progress)
        if self.progress.step % self.stride and not is_last:
            return
        epochs_before, self.epochs_done = self.epochs_done, self.length.epochs_done(self.progress)
        due = [action for action in self.intervals if self.is_due(action, epochs_before, is_last)]
        if self.uses_clock:  # The processes' clocks differ, so the main one decides.
            due = self.group.run_on_main(lambda: due)
        self.progress.pending = [
            action for action in self.intervals if action in {*due, *self.progress.pending}
        ]

    def is_due(self, action: str, epochs_before: float, is_last: bool) -> bool:
        """Return whether a periodic action, such as "validate", is due after the step that has just run.

        Args:
            epochs_before: The number of epochs done before that step, with a fraction.
            is_last: Whether that step was the run's last.
        """
        if is_last and action != "save":  # The loop saves the `final` checkpoint in any case.
            return True
        interval, step = self.intervals[action], self.progress.step
        if interval is None or (action == "validate" and step <= self.validate_after):
            return False
        if interval.unit == "step":
            return step % interval.amount == 0
        if interval.unit == "epoch":
            return whole_intervals(self.epochs_done, interval) > whole_intervals(epochs_before, interval)
        if interval.unit == "time":  # `20 times` means 20 evenly spaced times in the run.
            assert self.length.steps
            times = int(interval.amount)
            return step * times // self.length.steps > (step - 1) * times // self.length.steps
        return monotonic() - self.last_done[action] >= interval.amount

    def validates_only_at_end(self) -> bool:
        """Return whether it is certain that no validation is due before the run's last step."""
        interval = self.intervals["validate"]
        if interval is None:
            return True
        run_lengths = {"step": self.length.steps, "epoch": self.length.epochs, "time": 1}
        return interval.amount >= (run_lengths.get(interval.unit) or math.inf)

    def mark_done(self, action: str) -> None:
        """Remove a periodic action, such as "validate", from `progress.pending`.

        A wall-clock interval is measured from now, so even a slow action leaves time to train.
        """
        if action in self.progress.pending:
            self.progress.pending.remove(action)
            self.last_done[action] = monotonic()


def whole_intervals(epochs: float, interval: Interval) -> int:
    """Return how many whole intervals fit into this many epochs, allowing for floating-point error."""
    return math.floor(epochs / interval.amount + 1e-9)


def require_length(interval: Interval, length: RunLength) -> None:
    """Raise an InputError if an interval depends on a length that is unknown.

    `20 times` needs the length of the run, and a fraction such as `0.5 epoch` needs the length of the
    dataset.
    """
    if interval.unit == "time" and length.steps is None:
        raise InputError(f"`{interval.amount:g} times` needs the run's length; give `train.steps`")
    if interval.unit == "epoch" and interval.amount % 1 and length.samples_in_epoch is None:
        raise InputError(
            f"`{interval.amount:g} epoch` needs the dataset's length; give the interval in steps"
        )
