"""Requests to stop between two steps: signals and the time limit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType

from torch import nn

from concern.interval import Duration
from data.workers import STOP_SIGNALS
from experiment.background import Background
from experiment.distributed.group import Group

TIME_LIMIT = "the time limit"
SAFETY = 1.5
EXIT_SECONDS = 1.0  # for closing files and workers, and for Python itself to end
REPEAT_SECONDS = 0.5  # a wrapper such as make passes on the Ctrl-C that the terminal already sent


class Stopped(Exception):
    """The run was asked to stop, and can be resumed."""


class StopRequests:
    def __init__(self, time_limit: Duration | None, started: float, group: Group) -> None:
        self.group = group
        self.agreed: list[str | None] = []  # an answer for the next check, if there is one yet
        self.deadline = started + time_limit.seconds if time_limit else None
        self.signal: signal.Signals | None = None
        self.signalled_at = 0.0
        self.save_seconds = 0.0  # a guess, until a save has been timed
        self.background: Background | None = None
        self.longest_gap = 0.0
        self.last_check: float | None = None

    def check(self) -> None:
        """Raise Stopped in every process, if any of them has a reason."""
        reason = self.agreed.pop() if self.agreed else self.group.any_wish(self.reason())
        if reason:
            raise Stopped(reason)

    def confer(self, ended_by: str | None, model: nn.Module) -> str | None:
        """One message after a step makes the buffers alike, and settles the run's end and the next check."""
        if self.group.size == 1:
            return ended_by
        own = (ended_by, self.reason())
        wishes = [
            one for one in self.group.settle(model.buffers(), None if own == (None, None) else own) if one
        ]
        self.agreed = [next((reason for _, reason in wishes if reason), None)]
        return next((end for end, _ in wishes if end is not None), None)

    def reason(self) -> str | None:
        """A signal, or too little time to reach the next check and then save."""
        if self.signal:
            return self.signal.name
        if self.deadline is None:
            return None
        now = monotonic()
        # A slow first step or validation is forgotten gradually.
        self.longest_gap = max(self.longest_gap * 0.999, now - (self.last_check or now))
        self.last_check = now
        saving = self.save_seconds
        if self.background:  # a write that is under way comes before the last one
            saving = (self.background.seconds or saving) * (2 if self.background.job else 1)
        end = now + SAFETY * (self.longest_gap + saving) + EXIT_SECONDS
        return TIME_LIMIT if end > self.deadline else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self.hear) for number in STOP_SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def hear(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self.signalled_at = signal.Signals(number), monotonic()
        elif number == signal.SIGINT and monotonic() - self.signalled_at > REPEAT_SECONDS:
            raise KeyboardInterrupt
