"""A dry run in a process of its own, which takes a timed turn whenever it is asked to.

The process keeps a setting that crashes, hangs or compiles for too long from harming `labrig find speed`.
"""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from concern.config.mistakes import ConfigError
from concern.errors import InputError, RunError
from concern.tables import format_duration
from data.loading.worker_processes import STOP_SIGNALS, blocking_stop_signals
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import reserving_rank
from experiment.training.loop import TrainingLoop
from experiment.tuning.dry_run import dry_run
from experiment.tuning.memory import MemoryMonitor, limit_to_free_memory
from experiment.tuning.step_timing import RunFacts, StepTimer, Turn, WarmUp
from experiment.workflows.throwaway import prepare_process
from experiment.workflows.train_setup import Setup

CLOSING_SECONDS = 5.0  # A process has this long to end by itself, and is then killed.
TURN_STEPS_PER_WORKER = 10  # A turn has fewer steps than this for each worker, unless they are short.


class RunFailed(Exception):
    """A timed run has ended early.

    Args:
        reason: What happened, as the end of a sentence about the run, such as "runs out of memory".
        error: The full report, for when the run has the user's own settings.
        lacks_memory: Whether the run might work with more memory.
    """

    def __init__(
        self, reason: str, error: InputError | RunError | None = None, lacks_memory: bool = False
    ) -> None:
        super().__init__(reason, error, lacks_memory)
        self.reason = reason
        self.error = error or RunError(f"the experiment {reason}")
        self.lacks_memory = lacks_memory
        self.run: Any = None  # The TimedRun that raises the failure names itself here.


class TimedRun:
    """The experiment with some overrides, in a process that `start` begins and `close` ends.

    Attributes:
        facts: What the built experiment is like. It is there once the run has started.
        warm_up: The outcome of the first steps, likewise.
        start_seconds: The time from the start of the process to the end of those steps, likewise.
        patience: The seconds that the start may take, and by which a turn may be late. None is no limit.
    """

    facts: RunFacts
    warm_up: WarmUp
    start_seconds: float
    patience: float | None = None

    def __init__(self, config: ExperimentConfig, overrides: Sequence[str], log_level: str = "error") -> None:
        self.load_config = config.loader_with(list(overrides))
        self.log_level = log_level
        self.pipe: Connection | None = None
        self.stack = ExitStack()

    def start(self) -> None:
        """Build the experiment in a new process, and take its first steps."""
        started = time.monotonic()
        spawning = multiprocessing.get_context("spawn")
        # This process owns the folder, since the other may be killed.
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="labrig-")))
        self.pipe, child_pipe = spawning.Pipe()
        process = spawning.Process(target=serve, args=(self.load_config, self.log_level, folder, child_pipe))
        with reserving_rank(), blocking_stop_signals("spawn"), child_pipe:
            process.start()
            self.is_busy = True
            self.stack.callback(self.end_process, process)
        self.facts, self.warm_up = self.receive(self.patience)
        self.start_seconds = time.monotonic() - started

    def take_turn(self) -> Turn:
        """Time some steps. A run that was closed is started again first."""
        if self.pipe is None:
            self.start()
        assert self.pipe
        with suppress(OSError):  # If the process has died, `receive` reports that.
            self.pipe.send(None)
        steps = TURN_STEPS_PER_WORKER * (sum(self.facts.workers.values()) + 1)
        turn: Turn = self.receive(self.patience and self.patience + steps * self.warm_up.step_seconds)
        return turn

    def receive(self, patience: float | None) -> Any:
        """Return the process's next answer. Raise RunFailed if it fails, or takes over `patience` seconds."""
        assert self.pipe
        self.is_busy = True
        try:
            if self.pipe.poll(patience):
                answer = self.pipe.recv()
                self.is_busy = False
            else:
                answer = RunFailed(f"was stopped, as a few steps took over {format_duration(patience or 0)}")
        except (EOFError, OSError):
            answer = RunFailed("ends its process, by a crash or for lack of memory", lacks_memory=True)
        if isinstance(answer, RunFailed):
            self.close()
            answer.run = self
            raise answer
        return answer

    def end_process(self, process: multiprocessing.process.BaseProcess) -> None:
        """Close the pipe, which ends an idle process. Interrupt a busy one, and kill one that lingers."""
        assert self.pipe
        self.pipe.close()
        self.pipe = None
        try:
            if self.is_busy:
                process.terminate()
            process.join(CLOSING_SECONDS)
        finally:
            process.kill()
            process.join()

    def close(self) -> None:
        """End the process, which frees its memory, and remove its files."""
        self.stack.close()


def serve(
    load_config: Callable[[], ExperimentConfig], log_level: str, folder: Path, pipe: Connection
) -> None:
    """In a new process, send the run's facts and its warm-up, and then a turn for each request.

    An error is sent as a RunFailed. The process ends when the pipe is closed.
    """
    prepare_process()
    os.dup2(2, 1)  # Standard output is for the finder's result, and the user's code may print.
    monitor = MemoryMonitor()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends this process.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [*STOP_SIGNALS, signal.SIGURG])
            dry_run(load_config(), partial(take_turns, pipe), log_level, folder)
        except Exception as error:
            pipe.send(describe_failure(error, monitor.is_out_of_memory(error)))


def take_turns(pipe: Connection, setup: Setup, loop: TrainingLoop) -> None:
    """Send the facts and the warm-up of a dry run, and then take a turn for each request that arrives."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unlike a real run, this stops within a step.
    if setup.device.type == "cpu":
        limit_to_free_memory()
    timer = StepTimer(setup, loop)
    answer: tuple[RunFacts, WarmUp] | Turn = timer.facts, timer.warm_up()
    while True:
        if setup.device.type == "cuda":
            torch.cuda.empty_cache()  # The other run needs room for its activations.
        pipe.send(answer)
        try:
            pipe.recv()
        except (EOFError, ConnectionError):
            return
        answer = timer.take_turn()


def describe_failure(error: Exception, lacks_memory: bool) -> RunFailed:
    """Return a RunFailed for an error. It holds only text, since the user's errors may not be picklable."""
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, ConfigError):
        first_line = error.mistakes[0].problem
    report: InputError | RunError
    if isinstance(error, InputError | RunError):
        report = InputError(str(error)) if isinstance(error, InputError) else RunError(str(error))
    else:
        first_line = f"{type(error).__name__}: {first_line}"
        report = RunError("the experiment fails\n" + "".join(traceback.format_exception(error)).rstrip())
    return RunFailed("runs out of memory" if lacks_memory else f"fails: {first_line}", report, lacks_memory)
