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
from experiment.distributed.group import local_rank

POLL_SECONDS = 0.2
GRACE_SECONDS = 1.0  # for the process that failed to tell its error first
FOR_EVER = timedelta(days=3650)


class Watch:
    """The first failure is posted in the group's store, where a thread of each process looks for it.

    A process that raises posts its own error. One that dies is posted by its neighbour, which is always
    waiting for a farewell from it.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.store: dist.Store | None = None
        self.before_exit: Callable[[str], None] | None = None  # is told the cause
        self.over = threading.Event()
        self.lookout = threading.Thread(target=self.look_out, daemon=True)
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.farewell = threading.Lock()  # taken when it is said

    def attach(self, store: dist.Store) -> None:
        self.ring = dist.new_group(backend="gloo", timeout=FOR_EVER)
        self.store = store
        self.listener.start()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.lookout.start()
        try:
            yield
        except BaseException as error:
            if self.store is not None:
                self.own_up(error)
            raise
        else:
            self.say_farewell()
            self.listener.join()
            dist.barrier(self.ring)  # the first may host the store, and must not leave while it is polled
            self.over.set()
            self.lookout.join()
            dist.barrier(self.ring)
            dist.destroy_process_group(self.ring)
        finally:
            self.over.set()

    def own_up(self, error: BaseException) -> None:
        """Returns only if this is the first failure. An error that all share is told by the first process."""
        self.yield_to_earlier_failure()
        self.over.set()
        self.lookout.join()
        # An error from a data worker has that worker's traceback as its message.
        message = (str(error).strip().splitlines() or [""])[-1 if "Traceback" in str(error) else 0]
        cause = f"process {self.rank} failed: {type(error).__name__}: {message}"
        cause += "\n" + "".join(traceback.format_exception(error))
        cause = cause.encode(errors="replace").decode()
        if (posted := self.post(cause)) != cause:
            self.leave(posted)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the launcher could cut the traceback short
        if self.rank and isinstance(error, InputError | RunError):  # a traceback gets its rank from torch
            error.args = (f"in process {self.rank}: {error}",)
        self.say_farewell()
        self.listener.join(GRACE_SECONDS)

    def yield_to_earlier_failure(self) -> None:
        """Does not return if another process has failed: an error here is then only the echo of that."""
        time.sleep(POLL_SECONDS * (3 if self.rank else 1))
        if self.failure():
            self.lookout.join()

    def post(self, cause: str) -> str:
        """Returns the cause that was posted first."""
        assert self.store is not None
        try:
            return self.store.compare_set("failure", "", cause).decode()
        except RuntimeError:
            return cause

    def failure(self) -> str | None:
        try:
            posted = self.store is not None and self.store.check(["failure"])
            return self.store.get("failure").decode() if self.store is not None and posted else None
        except RuntimeError:
            return "the launcher of the first process has gone"

    def look_out(self) -> None:
        while not self.over.wait(POLL_SECONDS):
            if cause := self.failure():
                self.leave(cause)

    def listen(self) -> None:
        neighbour = (self.rank - 1) % self.size
        try:
            dist.recv(torch.zeros(1), neighbour, self.ring)
        except RuntimeError:
            self.post(f"process {neighbour} died")

    def say_farewell(self) -> None:
        if self.farewell.acquire(blocking=False):
            with suppress(RuntimeError):
                dist.send(torch.zeros(1), (self.rank + 1) % self.size, self.ring)

    def leave(self, cause: str) -> NoReturn:
        """End at once: the main thread may be stuck. Checkpoints are safe from that, as from any kill."""
        try:
            threading.Thread(target=self.say_farewell, daemon=True).start()
            if self.before_exit:
                self.before_exit(cause)
            time.sleep(GRACE_SECONDS)
            if not local_rank():
                print(f"error: all processes stop, as {cause.splitlines()[0]}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
