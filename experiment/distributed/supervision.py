"""Starting the program in `supervisor.py`, and exchanging signs of life and signals with it."""

import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from time import monotonic

from data.loading.worker_processes import STOP_SIGNALS, blocking_stop_signals
from experiment.distributed import supervisor

PATIENCE_SECONDS = 300.0  # Without `hang_timeout`, a run may make no progress for this long after a signal.
SHORT_PATIENCE_SECONDS = 22.0  # This applies once a signal is repeated. It outlasts a stop's wait for data.


class Supervisor:
    """A subprocess that ends this process if no thread of it can run, and that notices stop signals for it.

    Python calls a signal's handler only when the main thread runs Python code, which a hung thread may never
    do again. The subprocess learns of a signal regardless.

    Attributes:
        signal: The first stop signal, or None if none has come.
        signalled_at: When that signal came, by `time.monotonic`.
        is_repeated: Whether a stop signal has come twice.
    """

    def __init__(self, timeout: float | None) -> None:
        """Start the subprocess. `timeout` is the run's `hang_timeout` in seconds, if it has one."""
        self.signal: signal.Signals | None = None
        self.signalled_at = 0.0
        self.is_repeated = False
        # Hardly any program uses this signal, and it ends a process without a core dump.
        faulthandler.register(signal.SIGVTALRM, file=2, chain=True)
        limits = [timeout or math.inf, timeout or PATIENCE_SECONDS, SHORT_PATIENCE_SECONDS]
        numbers = map(int, [os.getpid(), signal.SIGVTALRM, *STOP_SIGNALS])
        command = [sys.executable, "-I", "-S", supervisor.__file__, *map(str, [*limits, *numbers])]
        with blocking_stop_signals("fork"):  # They stay blocked in the subprocess.
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self.process.stdin
        assert self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout
        for pipe in (self.input, self.output):
            os.set_blocking(pipe.fileno(), False)
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.keep_in_touch, daemon=True)
        self.thread.start()

    def keep_in_touch(self) -> None:
        """Keep telling the subprocess that threads can run here, and note the signals that it saw."""
        with suppress(OSError):  # Somebody may have killed the subprocess.
            while not self.done.wait(supervisor.POLL_SECONDS):
                self.input.write(supervisor.ALIVE)
                for line in (self.output.read(4096) or b"").splitlines():
                    number, is_repeat = map(int, line.split())
                    self.is_repeated |= bool(is_repeat)
                    if self.signal is None:
                        self.signalled_at, self.signal = monotonic(), signal.Signals(number)

    @contextmanager
    def receiving_signals(self) -> Iterator[None]:
        """Within the block, let the subprocess see this process's signals. This is for the main thread."""
        hide_signals_of_forks()
        previous = signal.set_wakeup_fd(self.input.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)

    def close(self) -> None:
        """End the subprocess."""
        self.done.set()
        self.thread.join()
        with self.process:
            self.process.kill()
        faulthandler.unregister(signal.SIGVTALRM)


@cache
def hide_signals_of_forks() -> None:
    """Keep a forked child from reporting its own signals as this process's, as it does when a pool ends."""
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
