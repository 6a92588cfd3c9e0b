"""Requests to stop between two steps: signals and the time limit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType

from concern.interval import Duration
from data.workers import STOP_SIGNALS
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
        self.deadline = started + time_limit.seconds if time_limit else None
        self.signal: signal.Signals | None = None
        self.signalled_at = 0.0
        self.save_seconds = 0.0
        self.longest_gap = 0.0
        self.last_check: float | None = None

    def check(self) -> None:
        """Raise Stopped in every process, if any of them has a reason."""
        if reason := self.group.any_wish(self.reason()):
            raise Stopped(reason)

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
        end = now + SAFETY * (self.longest_gap + self.save_seconds) + EXIT_SECONDS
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
