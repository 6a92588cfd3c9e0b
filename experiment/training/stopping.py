"""Ending a run between two steps: by a signal, by the time limit, or because a hook says so."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

from pydantic import PositiveInt
from torch import nn

from concern.errors import RunError
from concern.stdio import drop_blocked_outputs
from data.loading.feeds import DatasetFeed, Feed
from data.loading.worker_processes import STOP_SIGNALS
from data.loading.workers import STUCK_SECONDS
from experiment.distributed.parallelism import Parallelism
from experiment.run.progress import Progress
from experiment.run.scores import PlateauCounter, Scores

log = logging.getLogger("labrig")

TIME_LIMIT = "the time limit"
PRUNED = "the search"
SAFETY_FACTOR = 1.5  # A step or a save may take this many times as long as the earlier ones.
EXIT_SECONDS = 1.0  # for closing files and workers, and for Python itself to end
# A second Ctrl-C within this time is ignored, since a wrapper such as make forwards a copy of the first.
REPEAT_SECONDS = 0.5
DATA_SECONDS = 2.0  # how long a stop waits for a batch
LONG_DATA_SECONDS = 20.0  # how long it waits if no exact checkpoint can be saved without that batch
POLL_SECONDS = 0.2


class Stopped(BaseException):
    """The run was asked to stop, and can be resumed. A dataset's `except Exception` must not catch this."""


class StopReasons(NamedTuple):
    """One process's reasons to end the run. They are sent to all processes, so that all end together."""

    ended_by: str | None  # the reason to finish the run, as given to `Trainer.stop`
    stopped_by: str | None  # the reason to stop and resume later, such as a signal


class Stopper:
    """Makes all processes stop or finish at the same step, whichever of them had the reason.

    Args:
        deadline: A time of `time.monotonic`, by which the process must have ended.
        seconds_to_save: Returns an estimate of how long saving a checkpoint will take.
        feeds: The sources of training and validation batches. A stop may have to interrupt one of them while
            it waits for a batch.
    """

    def __init__(
        self,
        deadline: float | None,
        seconds_to_save: Callable[[], float],
        progress: Progress,
        model: nn.Module,
        parallelism: Parallelism,
        feeds: Sequence[Feed] = (),
    ) -> None:
        """Prepare to stop all ranks at the same step, in time to save before `deadline` if there is one.

        `deadline` is a time of `time.monotonic`, and `seconds_to_save` estimates how long a save takes.
        `feeds` are the sources of batches, which a stop may have to interrupt.
        """
        self.deadline = deadline
        self.seconds_to_save = seconds_to_save
        self.progress = progress
        self.model = model
        self.parallelism = parallelism
        self.group = parallelism.group
        self.feeds = feeds
        self.signal: signal.Signals | None = None
        self.signalled_at = 0.0
        self.request: str | None = None  # Other code, such as a search's hook, sets this to stop the run.
        self.started = monotonic()
        self.last_check: float | None = None
        self.longest_gap = 0.0  # the longest time between two checks, in seconds
        # `sync_processes` collects these after a step, which saves the next `check` a collective call.
        self.all_reasons: list[StopReasons] | None = None

    def check(self) -> None:
        """Raise Stopped in every process if any process has a reason to stop, such as a signal.

        The loop calls this before each step and each validation batch. It also records that the process is
        making progress, for `hang_timeout`.
        """
        self.group.heartbeat.beat()
        self.group.heartbeat.step = self.progress.step
        all_reasons, self.all_reasons = self.all_reasons, None
        if all_reasons is None:
            reason = self.group.first_not_none(self.local_reason())
        else:
            reason = next((reasons.stopped_by for reasons in all_reasons if reasons.stopped_by), None)
        if reason:
            raise Stopped(reason)

    def sync_processes(self) -> None:
        """After a step, broadcast the model's buffers, and exchange each process's reasons to end the run.

        One collective call does both. If a hook has called `Trainer.stop` in any process, the run is marked
        as ended in all. Other reasons, such as a signal, are kept for the next `check`.
        """
        if self.group.size == 1:
            return
        reasons = StopReasons(self.progress.ended_by, self.local_reason())
        self.all_reasons = self.parallelism.sync_buffers_and_stop_requests(
            self.model, None if reasons == (None, None) else reasons
        )
        for reasons in self.all_reasons:
            if reasons.ended_by is not None:
                self.progress.ended_by = reasons.ended_by
                break

    def agree_on_end(self) -> None:
        """End the run in all processes if a hook has ended it in any one."""
        self.progress.ended_by = self.group.first_not_none(self.progress.ended_by)

    def local_reason(self) -> str | None:
        """Return this process's reason to stop, or None.

        The reason is the text in `self.request`, the name of a signal, or the time limit. The limit counts as
        reached when too little time is left to get to the next `check` and then save a checkpoint.
        """
        if self.request:
            return self.request
        if self.signal:
            return self.signal.name
        if self.deadline is None:
            return None
        now = monotonic()
        # The maximum decays, so that one slow first step or validation does not count forever.
        self.longest_gap = max(self.longest_gap * 0.999, now - (self.last_check or now))
        self.last_check = now
        end = now + SAFETY_FACTOR * (self.longest_gap + self.seconds_to_save()) + EXIT_SECONDS
        return TIME_LIMIT if end > self.deadline else None

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Within the block, a stop signal is noted for the next `check` rather than ending the process.

        If the run hangs, so that no `check` comes, the group's hang detector ends it.
        """
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
                if self.group.hang_detector:
                    stack.enter_context(self.group.hang_detector.watching_signals(self.seconds_to_save))
                for number in STOP_SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self.on_signal))
                if hasattr(signal, "SIGURG"):
                    stack.enter_context(self.interrupting_waits())
            try:
                yield
            finally:
                if self.signal:  # The command's last lines must not keep it from ending.
                    drop_blocked_outputs()

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Note the first stop signal. A second Ctrl-C ends the run at once."""
        if self.signal is None:
            self.signalled_at, self.signal = monotonic(), signal.Signals(number)
        elif number == signal.SIGINT and monotonic() - self.signalled_at > REPEAT_SECONDS:
            self.group.heartbeat.beat()  # The run gets time to clean up.
            raise KeyboardInterrupt

    @contextmanager
    def interrupting_waits(self) -> Iterator[None]:
        """Within the block, let a stop interrupt the main thread if that is stuck in loading or printing.

        A stop normally takes effect at the next `check`, which a stuck loader would delay forever. Only a
        signal wakes the main thread from every kind of wait, so a background thread sends it SIGURG. That
        signal is otherwise unused, and is harmless if it comes late.
        """
        done, main_thread = threading.Event(), threading.get_ident()

        def wake_when_overdue() -> None:
            """In the background thread, send SIGURG to the main thread whenever a stop is overdue."""
            while not done.wait(POLL_SECONDS):
                if self.overdue_reason(DATA_SECONDS):
                    drop_blocked_outputs()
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
        """Return why the run should have stopped by now, or None if no stop is overdue.

        A stop is overdue if a signal arrived more than `patience` seconds ago. It is also overdue if there
        has been no `check` for that long, and the time limit leaves only just enough time to save and exit.
        """
        now = monotonic()
        if self.signal and now - self.signalled_at > patience:
            return self.signal.name
        if self.deadline is None or now - (self.last_check or self.started) < patience:
            return None
        seconds_to_exit = SAFETY_FACTOR * self.seconds_to_save() + STUCK_SECONDS + EXIT_SECONDS
        return TIME_LIMIT if now + seconds_to_exit > self.deadline else None

    def stop_if_loading(self, number: int, frame: FrameType | None) -> None:
        """Handle SIGURG: if a stop is overdue and the main thread is waiting for a batch, abandon the wait.

        With one process, raise Stopped, so that a checkpoint is saved. With several, raise RunError, since
        they cannot save together. The batch is given more time if interrupting it rules out a checkpoint from
        which the run resumes exactly.
        """
        feed = self.loading_feed()
        if feed is None:
            return
        is_exact = self.group.size == 1 and feed.is_safe_to_interrupt()
        if not (reason := self.overdue_reason(DATA_SECONDS if is_exact else LONG_DATA_SECONDS)):
            return
        self.group.heartbeat.beat()
        if self.group.size > 1:  # The other processes are in the middle of the step.
            raise RunError(f"stopped by {reason} while no batch came; resume from the last checkpoint")
        if not is_exact:
            log.warning("the dataset's state is saved in the middle of a batch, so a resume may not be exact")
        raise Stopped(reason)

    def loading_feed(self) -> DatasetFeed | None:
        """Return the source of batches that is loading or waiting for a batch right now, or None."""
        for feed in self.feeds:
            for dataset_feed in feed.dataset_feeds():
                if dataset_feed.is_loading:
                    return dataset_feed
        return None


@dataclass(kw_only=True)
class EarlyStopping(PlateauCounter):
    """End the run when a score stops improving.

    Args:
        patience: The number of validations in a row without improvement that ends the run.
    """

    patience: PositiveInt

    def after_validation(self, trainer: Any, scores: Scores) -> None:
        """Stop the run if the score has not improved in the last `patience` validations."""
        if self.count_plateau(scores, trainer.step, trainer.settings.model_saver.best) >= self.patience:
            trainer.stop(f"{self.best.metric} has not improved since step {self.best.step or 0}")
