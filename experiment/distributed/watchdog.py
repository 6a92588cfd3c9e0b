"""Ending every process soon after one fails, even a process that is busy or waits for a GPU."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from concern.errors import InputError, RunError
from concern.stdio import blocked_outputs, print_message
from experiment.distributed.ranks import local_rank

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0  # The process that failed gets this long to print its error first.
RECORD_SECONDS = 30.0  # Recording a failure, in the run folder and the writers, may take this long.
FOR_EVER = timedelta(days=3650)


class Watchdog:
    """Threads that end this process soon after any process of the group has failed.

    The first failure is posted in the group's store, where a thread of each process looks for it.
    A process that raises an exception posts its own error. A process that is killed cannot, so the ranks form
    a ring: each waits for a goodbye message from the previous rank, and posts that rank's death if the
    connection breaks first.

    Args:
        store: The group's store, or None for a single process, whose watchdog is used only to end a hang.
    """

    def __init__(self, rank: int, size: int, store: "dist.Store | None") -> None:
        """Create, without starting them, the threads that end this process if another rank fails.

        `size` is the world size. `store` is the process group's store, or None for a single process.
        """
        self.rank = rank
        self.size = size
        self.store = store
        # The goodbye messages have a process group to themselves, since they are awaited for the whole run.
        self.ring: Any = None if store is None else dist.new_group(backend="gloo", timeout=FOR_EVER)
        # This optional callback is given the cause just before the watchdog ends this process.
        self.before_exit: Callable[[str], None] | None = None
        self.done = threading.Event()
        self.poller = threading.Thread(target=self.poll_for_failure, daemon=True)
        self.listener = threading.Thread(target=self.wait_for_goodbye, daemon=True)
        self.goodbye_lock = threading.Lock()  # It is acquired once, when the goodbye message is sent.

    @contextmanager
    def running(self) -> Iterator[None]:
        """While the block runs, watch for other ranks' failures. If it raises, notify the other ranks."""
        self.poller.start()
        self.listener.start()
        try:
            yield
        except BaseException as error:
            self.post_own_failure(error)
            raise
        else:
            self.say_goodbye()
            self.listener.join()
            # The main process may host the store, and must not leave while another process polls it.
            dist.barrier(self.ring)
            self.done.set()
            self.poller.join()
            dist.barrier(self.ring)
            dist.destroy_process_group(self.ring)
        finally:
            self.done.set()

    def post_own_failure(self, error: BaseException) -> None:
        """Post this process's `error` in the store, and exit at once if another process has failed first.

        If all processes raise the same error, only the main process reports it.
        """
        self.exit_if_another_failed()
        self.done.set()
        self.poller.join()
        cause = describe_failure(self.rank, error)
        first_cause = self.post(cause)
        if first_cause != cause:
            self.exit(first_cause)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The launcher could cut the traceback short.
        if self.rank and isinstance(error, InputError | RunError):  # torch adds the rank to a traceback.
            error.args = (f"in process {self.rank}: {error}",)
        self.say_goodbye()
        self.listener.join(GRACE_SECONDS)

    def exit_if_another_failed(self) -> None:
        """Wait a moment, and end this process if another process has posted a failure.

        An error in this process is then only a consequence, and is not shown.
        """
        if self.store is None:
            return
        time.sleep(3 * POLL_SECONDS if self.rank else POLL_SECONDS)  # The main process gets to post first.
        if self.read_failure():
            self.poller.join()  # The poller finds the failure too, and exits the process.

    def post(self, cause: str) -> str:
        """Post `cause` in the store unless a failure is there already, and return the first cause posted."""
        assert self.store is not None
        try:
            return self.store.compare_set("failure", "", cause).decode()
        except RuntimeError:
            return cause

    def read_failure(self) -> str | None:
        """Return the cause of the group's first failure, or None if no process has failed."""
        if self.store is None:
            return None
        try:
            return self.store.get("failure").decode() if self.store.check(["failure"]) else None
        except RuntimeError:
            return "the launcher of the first process has gone"

    def poll_for_failure(self) -> None:
        """Keep reading the store until the work is done, and end this process if a failure is posted."""
        while not self.done.wait(POLL_SECONDS):
            if cause := self.read_failure():
                self.exit(cause)

    def wait_for_goodbye(self) -> None:
        """Wait for the previous rank's goodbye message, and post its death if the connection breaks."""
        neighbour = (self.rank - 1) % self.size
        try:
            dist.recv(torch.zeros(1), neighbour, self.ring)
        except RuntimeError:
            self.post(f"process {neighbour} died")

    def say_goodbye(self) -> None:
        """Notify the next rank, at most once, that this process is exiting on purpose and has not died."""
        if self.store is not None and self.goodbye_lock.acquire(blocking=False):
            with suppress(RuntimeError):
                dist.send(torch.zeros(1), (self.rank + 1) % self.size, self.ring)

    def end_all(self, cause: str) -> NoReturn:
        """Post `cause` in the store so that the other ranks exit, and then exit. Any thread may call it."""
        if self.store is not None:
            self.done.set()
            threading.Thread(target=self.post, args=(cause,), daemon=True).start()
        self.exit(cause)

    def exit(self, cause: str) -> NoReturn:
        """Report `cause` and end this process with status 1, without unwinding the main thread.

        The main thread may be stuck. Checkpoints are written atomically, so such an exit cannot damage them.
        """
        try:
            threading.Thread(target=self.say_goodbye, daemon=True).start()
            if before_exit := self.before_exit:
                # A thread that is stuck in printing holds the locks that logging needs.
                seconds = GRACE_SECONDS if blocked_outputs() else RECORD_SECONDS
                call_with_timeout(lambda: before_exit(cause), seconds)
            time.sleep(GRACE_SECONDS)
            if self.size > 1 and not local_rank():
                message = f"error: all processes stop, as {cause.splitlines()[0]}"
                call_with_timeout(lambda: print_message(message), POLL_SECONDS)
            for worker in multiprocessing.active_children():  # One that hangs may not notice this exit.
                worker.kill()
        finally:
            os._exit(1)


def call_with_timeout(function: Callable[[], object], seconds: float) -> None:
    """Call `function` in a thread, and wait for it for at most `seconds`."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(seconds)


def describe_failure(rank: int, error: BaseException) -> str:
    """Return a line that names the process and its error, followed by the traceback."""
    # An error from a worker has that worker's traceback as its message, so its last line says the most.
    lines = [line for line in str(error).strip().splitlines() if not line.startswith("while ")] or [""]
    message = lines[-1] if "Traceback" in str(error) else lines[0]
    heading = f"process {rank} failed: {type(error).__name__}: {message}"
    text = heading + "\n" + "".join(traceback.format_exception(error))
    return text.encode(errors="replace").decode()
