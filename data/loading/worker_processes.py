"""Starting and ending the worker processes of a torch DataLoader."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

import torch

from concern.errors import RunError
from concern.memory import set_malloc_limits
from data.loading.fetcher import disable_opencv_threads

PREFETCHED_BATCHES = 2  # Each worker fetches this many batches ahead.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_start_method() -> str:
    """Return `multiprocessing`'s start method, without the side effect of locking in the default."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


class WorkerLoader:
    """A torch DataLoader with persistent workers, which ignore stop signals and run until `stop` is called.

    Each item of the dataset is a whole batch, which is passed on without collation.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Any],
        worker_count: int,
        start_method: str,
        pin_memory: bool,
        sampler: Iterable[Any] | None = None,
    ) -> None:
        """Build a torch DataLoader with persistent workers, for a dataset whose items are whole batches."""
        self.context = RecordingContext(start_method)
        self.loader = torch.utils.data.DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            num_workers=worker_count,
            prefetch_factor=PREFETCHED_BATCHES,
            persistent_workers=True,
            pin_memory=pin_memory,
            worker_init_fn=init_worker,
            multiprocessing_context=self.context,
            generator=torch.Generator(),  # Without one, torch would draw from the global generator.
        )
        self.iterator: Any = None  # torch's iterator owns the workers. It is None while there are none.

    def start_pass(self) -> Iterator[Any]:
        """Return an iterator for a new pass over the dataset. The workers begin prefetching immediately.

        The first call starts the worker processes. It raises a RunError if this version of torch manages them
        in an unknown way, since `stop` could then not end them.
        """
        if self.iterator is not None:
            return iter(self.loader)
        with blocking_stop_signals(self.context.start_method):
            self.iterator = iter(self.loader)
        if not (self.context.processes and hasattr(self.iterator, "__del__")):
            self.iterator = None
            raise RunError(
                f"torch {torch.__version__} starts or ends a DataLoader's workers in a way that labrig does "
                "not know; use `num_workers: 0`, or another version of torch"
            )
        return self.iterator

    def are_workers_alive(self) -> bool:
        """Return whether the workers have been started, and all of them are still running."""
        return self.iterator is not None and all(process.is_alive() for process in self.context.processes)

    def stop(self, timeout: float) -> None:
        """End the workers, and kill any that has not ended by itself after `timeout` seconds."""
        if self.iterator is None:
            return
        iterator, self.iterator = self.iterator, None
        # torch would wait ten seconds for each worker that is stuck, and then leave it running.
        timer = threading.Timer(timeout, self.kill_workers)
        timer.start()
        try:
            with suppress(RuntimeError):  # torch reports a worker that the timer has killed.
                # torch ends persistent workers when their iterator is finalised. Dropping the iterator would
                # not be enough, since a traceback may still refer to it.
                iterator.__del__()
        finally:
            timer.cancel()
            timer.join()
        self.kill_workers()
        for process in self.context.processes:
            process.release()

    def kill_workers(self) -> None:
        for process in self.context.processes:
            process.kill()


class WorkerProcess:
    """A proxy for a worker's `multiprocessing.Process`, which can still be joined after it is closed.

    When memory is pinned, some versions of torch join each worker once more as the program exits. A closed
    Process would raise an error there, whereas this proxy reports that the worker has ended.
    """

    def __init__(self, process: multiprocessing.Process) -> None:
        self.process = process
        self.is_released = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.process, name)

    def join(self, timeout: float | None = None) -> None:
        if not self.is_released:
            self.process.join(timeout)

    def is_alive(self) -> bool:
        return not self.is_released and self.process.is_alive()

    def release(self) -> None:
        """Wait for the process to end, and close the pipes that lead to it.

        If the fork server has died, `join` returns although the worker is still running. The worker then
        interprets the closed pipes as its parent's death, and exits.
        """
        self.process.join()
        self.is_released = True
        self.process.close()


class RecordingContext(BaseContext):
    """A `multiprocessing` context that records the processes it creates.

    A torch DataLoader keeps its workers private, and labrig needs them in order to kill one that is stuck.
    """

    def __init__(self, start_method: str) -> None:
        self.start_method = start_method
        self.processes: list[WorkerProcess] = []

    def get_start_method(self, allow_none: bool = False) -> str:
        return self.start_method

    def Process(self, *arguments: Any, **options: Any) -> WorkerProcess:
        """Return a new daemon process, which has not been started, and add it to `processes`."""
        context: Any = multiprocessing.get_context(self.start_method)
        self.processes.append(WorkerProcess(context.Process(*arguments, **options | {"daemon": True})))
        return self.processes[-1]


@contextmanager
def blocking_stop_signals(start_method: str) -> Iterator[None]:
    """Block SIGINT, SIGTERM and the other stop signals while the `with` block starts worker processes.

    A child inherits the signal mask, so no signal can kill a worker before `init_worker` sets it to be
    ignored. SIGURG, which labrig uses to interrupt a wait for data, is blocked too, since an interrupted
    start-up would leak its workers. With the "forkserver" `start_method`, the block runs with only SIGURG
    added to the mask.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGURG])
    try:
        if start_method != "fork":
            # Starting the tracker unblocks some signals, so it is done before the mask is set again below.
            resource_tracker.ensure_running()
        if start_method == "forkserver":  # The server would pass blocked signals on to the user's processes.
            signal.pthread_sigmask(signal.SIG_SETMASK, {*blocked_before, signal.SIGURG})
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def unchanged(batch: Any) -> Any:
    """Return the batch as it is. This is the `collate_fn` for batches that are already collated."""
    return batch


def init_worker(worker_id: int) -> None:
    """Set up a new worker to ignore stop signals, exit with its parent and keep OpenCV single-threaded."""
    # Ctrl-C and schedulers signal every process, but the main one must finish its step and save.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=exit_when_parent_dies, daemon=True).start()
    disable_opencv_threads()
    # By default glibc returns each batch's freed memory to the system, so the next batch causes page faults.
    set_malloc_limits(mmap_from=32 << 20, trim_from=256 << 20)


def exit_when_parent_dies() -> None:
    """Wait until the process that started this one has ended, and then exit at once."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
