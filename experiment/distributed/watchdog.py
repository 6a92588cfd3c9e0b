"""Ending every process soon after one fails, even a process that is busy or waits for a GPU."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from concern.errors import InputError, RunError
from experiment.distributed.ranks import local_rank

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0  # for the process that failed to tell its error first
FOR_EVER = timedelta(days=3650)


class Watchdog:
    """The first failure is posted in the group's store, where a thread of each process looks for it.

    A process that raises posts its own error. The death of one is posted by the next rank, which is always
    waiting for a goodbye message from it, and gets an error when the connection breaks.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.store: dist.Store | None = None
        self.before_exit: Callable[[str], None] | None = None  # called with the cause of another's failure
        self.done = threading.Event()
        self.poller = threading.Thread(target=self.poll_for_failure, daemon=True)
        self.listener = threading.Thread(target=self.wait_for_goodbye, daemon=True)
        self.goodbye = threading.Lock()  # acquired once, when the message is sent

    def attach(self, store: "dist.Store") -> None:
        self.ring = dist.new_group(backend="gloo", timeout=FOR_EVER)
        self.store = store
        self.listener.start()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.poller.start()
        try:
            yield
        except BaseException as error:
            if self.store is not None:
                self.post_own_failure(error)
            raise
        else:
            self.say_goodbye()
            self.listener.join()
            dist.barrier(
                self.ring
            )  # the main process may host the store, and must not leave while it is polled
            self.done.set()
            self.poller.join()
            dist.barrier(self.ring)
            dist.destroy_process_group(self.ring)
        finally:
            self.done.set()

    def post_own_failure(self, error: BaseException) -> None:
        """Returns only if this is the first failure. An error that all share is told by the main process."""
        self.exit_if_another_failed()
        self.done.set()
        self.poller.join()
        # An error from a data worker has that worker's traceback as its message.
        lines = [line for line in str(error).strip().splitlines() if not line.startswith("while ")] or [""]
        message = lines[-1] if "Traceback" in str(error) else lines[0]
        cause = f"process {self.rank} failed: {type(error).__name__}: {message}"
        cause += "\n" + "".join(traceback.format_exception(error))
        cause = cause.encode(errors="replace").decode()
        if (posted := self.post(cause)) != cause:
            self.exit(posted)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the launcher could cut the traceback short
        if self.rank and isinstance(error, InputError | RunError):  # a traceback gets its rank from torch
            error.args = (f"in process {self.rank}: {error}",)
        self.say_goodbye()
        self.listener.join(GRACE_SECONDS)

    def exit_if_another_failed(self) -> None:
        """Does not return if another process has failed: an error here is then only a consequence."""
        time.sleep(3 * POLL_SECONDS if self.rank else POLL_SECONDS)  # the main process gets to post first
        if self.failure():
            self.poller.join()

    def post(self, cause: str) -> str:
        """Returns the cause that was posted first."""
        assert self.store is not None
        try:
            return self.store.compare_set("failure", "", cause).decode()
        except RuntimeError:
            return cause

    def failure(self) -> str | None:
        if self.store is None:
            return None
        try:
            return self.store.get("failure").decode() if self.store.check(["failure"]) else None
        except RuntimeError:
            return "the launcher of the first process has gone"

    def poll_for_failure(self) -> None:
        while not self.done.wait(POLL_SECONDS):
            if cause := self.failure():
                self.exit(cause)

    def wait_for_goodbye(self) -> None:
        neighbour = (self.rank - 1) % self.size
        try:
            dist.recv(torch.zeros(1), neighbour, self.ring)
        except RuntimeError:
            self.post(f"process {neighbour} died")

    def say_goodbye(self) -> None:
        if self.store is not None and self.goodbye.acquire(blocking=False):
            with suppress(RuntimeError):
                dist.send(torch.zeros(1), (self.rank + 1) % self.size, self.ring)

    def end_all(self, cause: str) -> NoReturn:
        """From any thread of a process that has not failed itself."""
        if self.store is not None:
            self.done.set()
            threading.Thread(target=self.post, args=(cause,), daemon=True).start()
        self.exit(cause)

    def exit(self, cause: str) -> NoReturn:
        """End at once: the main thread may be stuck. Checkpoints are safe from that, as from any kill."""
        try:
            threading.Thread(target=self.say_goodbye, daemon=True).start()
            if self.before_exit:
                self.before_exit(cause)
            time.sleep(GRACE_SECONDS)
            if self.size > 1 and not local_rank():
                print(f"error: all processes stop, as {cause.splitlines()[0]}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
