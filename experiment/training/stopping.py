"""Ending a run between two steps: by a signal, by the time limit, or because a hook says so."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

from pydantic import PositiveInt
from torch import nn

from concern.errors import RunError
from data.loading.loader import loading_feed
from data.loading.workers import STOP_SIGNALS, STUCK_SECONDS
from experiment.distributed.parallelism import Parallelism
from experiment.run.progress import Progress
from experiment.run.scores import PlateauCounter, Scores

log = logging.getLogger("labrig")

TIME_LIMIT = "the time limit"
PRUNED = "the search"
SAFETY_FACTOR = 1.5
EXIT_SECONDS = 1.0  # for closing files and workers, and for Python itself to end
REPEAT_SECONDS = 0.5  # a wrapper such as make passes on the Ctrl-C that the terminal already sent
DATA_SECONDS = 2.0  # how long a stop waits for a batch
LONG_DATA_SECONDS = 20.0  # the same, where no exact checkpoint can be saved without that batch
POLL_SECONDS = 0.2


class Stopped(BaseException):
    """The run was asked to stop, and can be resumed. A dataset's `except Exception` must not catch this."""


class Vote(NamedTuple):
    """What one process asks of all."""

    ended_by: str | None  # to finish the run, as `Trainer.stop` asked
    stopped_by: str | None  # to stop it for now


class Stopper:
    """Makes all processes stop or finish at the same step, whichever of them had the reason.

    Args:
        deadline: A time of `time.monotonic`, by which the process must have ended.
        seconds_to_save: How long the last save will take.
    """

    def __init__(
        self,
        deadline: float | None,
        seconds_to_save: Callable[[], float],
        progress: Progress,
        model: nn.Module,
        parallelism: Parallelism,
    ) -> None:
        self.deadline = deadline
        self.seconds_to_save = seconds_to_save
        self.progress = progress
        self.model = model
        self.parallelism, self.group = parallelism, parallelism.group
        self.signal: signal.Signals | None = None
        self.signalled_at = 0.0
        self.request: str | None = None  # a reason to stop that another part of labrig has
        self.started = monotonic()
        self.last_check: float | None = None
        self.longest_gap = 0.0  # between two checks
        self.votes: list[Vote] | None = None  # from the end of the step, until `check` has used them

    def check(self) -> None:
        """Raise Stopped in every process, if any of them has a reason."""
        self.group.pulse.beat()
        self.group.pulse.step = self.progress.step
        votes, self.votes = self.votes, None
        if votes is None:
            reason = self.group.first_vote(self.own_reason())
        else:
            reason = next((vote.stopped_by for vote in votes if vote.stopped_by), None)
        if reason:
            raise Stopped(reason)

    def sync_processes(self) -> None:
        """After each step the processes exchange the model's buffers, and their votes travel with those."""
        if self.group.size == 1:
            return
        vote = Vote(self.progress.ended_by, self.own_reason())
        self.votes = self.parallelism.sync_and_vote(self.model, None if vote == (None, None) else vote)
        for vote in self.votes:
            if vote.ended_by is not None:
                self.progress.ended_by = vote.ended_by
                break

    def agree_on_end(self) -> None:
        """A hook may have ended the run in one process only."""
        self.progress.ended_by = self.group.first_vote(self.progress.ended_by)

    def own_reason(self) -> str | None:
        """A request, a signal, or too little time to reach the next check and then save."""
        if self.request:
            return self.request
        if self.signal:
            return self.signal.name
        if self.deadline is None:
            return None
        now = monotonic()
        # A slow first step or validation is forgotten gradually.
        self.longest_gap = max(self.longest_gap * 0.999, now - (self.last_check or now))
        self.last_check = now
        end = now + SAFETY_FACTOR * (self.longest_gap + self.seconds_to_save()) + EXIT_SECONDS
        return TIME_LIMIT if end > self.deadline else None

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            handlers = {number: signal.signal(number, self.on_signal) for number in STOP_SIGNALS}
        try:
            with self.interrupting_waits() if handlers and hasattr(signal, "SIGURG") else nullcontext():
                yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signalled_at, self.signal = monotonic(), signal.Signals(number)
        elif number == signal.SIGINT and monotonic() - self.signalled_at > REPEAT_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def interrupting_waits(self) -> Iterator[None]:
        """Data that never comes would keep the loop from its next `check`.

        Only a signal wakes the main thread from any wait. SIGURG is free, and harmless if it comes late.
        """
        done, main_thread = threading.Event(), threading.get_ident()

        def wake_when_overdue() -> None:
            while not done.wait(POLL_SECONDS):
                if self.overdue_reason(DATA_SECONDS):
                    signal.pthread_kill(main_thread, signal.SIGURG)

        handler = signal.signal(signal.SIGURG, self.stop_if_loading)
        thread = threading.Thread(target=wake_when_overdue, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            signal.signal(signal.SIGURG, handler or signal.SIG_DFL)

    def overdue_reason(self, patience: float) -> str | None:
        """The reason for a stop that `check` should have made by now."""
        now = monotonic()
        if self.signal and now - self.signalled_at > patience:
            return self.signal.name
        if self.deadline is None or now - (self.last_check or self.started) < patience:
            return None
        to_end = SAFETY_FACTOR * self.seconds_to_save() + STUCK_SECONDS + EXIT_SECONDS
        return TIME_LIMIT if now + to_end > self.deadline else None

    def stop_if_loading(self, number: int, frame: FrameType | None) -> None:
        if not (frame and (feed := loading_feed(frame))):
            return
        is_exact = self.group.size == 1 and feed.is_safe_to_interrupt()
        if not (reason := self.overdue_reason(DATA_SECONDS if is_exact else LONG_DATA_SECONDS)):
            return
        if self.group.size > 1:  # the others are in the middle of the step
            raise RunError(f"stopped by {reason} while no batch came; resume from the last checkpoint")
        if not is_exact:
            log.warning("the dataset's state is saved in the middle of a batch, so a resume may not be exact")
        raise Stopped(reason)


@dataclass(kw_only=True)
class EarlyStopping(PlateauCounter):
    """End the run when a score stops improving.

    Args:
        patience: Validations in a row without improvement.
    """

    patience: PositiveInt

    def after_validation(self, trainer: Any, scores: Scores) -> None:
        if self.count_plateau(scores, trainer.step, trainer.settings.model_saver.best) >= self.patience:
            trainer.stop(f"{self.best.metric} has not improved since step {self.best.step or 0}")
