"""Fetching batches in other processes, through torch's DataLoader."""

import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, tee
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NamedTuple

import torch

from concern.errors import InputError
from concern.memory import set_malloc_limits
from concern.tensors import bytes_in
from data.loading.fetcher import Fetcher, disable_opencv_threads
from data.loading.sampler import BatchRequest
from data.loading.watch import Watch
from data.loading.worker_copies import WorkerCopies

log = logging.getLogger("labrig")

SHARED_MEMORY = Path("/dev/shm")
PREFETCHED = 2
# How long a worker has to end by itself. A healthy one may be writing a cache, and should not be killed.
RESTART_SECONDS = 10.0
CLOSING_SECONDS = 3.0
STUCK_SECONDS = 0.3  # if the wait for it was given up
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


class Fetched(NamedTuple):
    """A worker's answer to a request."""

    batch: Any
    changed: list[str]  # the parts of the dataset that loading this batch changed, if the worker looked
    advanced: list[str]  # those of them that are no cache


class Workers:
    """Processes that stay alive from one call of `fetch` to the next, unless the dataset changes."""

    def __init__(self, fetcher: Fetcher, count: int, start_method: str | None, pin: bool) -> None:
        most = max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        if count > most:
            log.info(f"using {most} workers rather than {count}: one for each core")
            count = most
        self.fetcher, self.count, self.pin = fetcher, count, pin
        self.start_method = start_method or default_start_method()
        self.requests = RequestSampler()
        self.copies = WorkerCopies(fetcher, forked=self.start_method == "fork")
        self.loader: Any = None
        self.answers: Iterator[Fetched] | None = None  # None drops what has been fetched ahead
        self.is_waiting = False
        self.may_retry = self.start_method == "forkserver"

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[tuple[BatchRequest, Any]]:
        self.answers, starts_epoch = None, True
        while request := next(requests, None):
            self.is_waiting = True
            if self.loader is not None and self.copies.are_stale(thorough=starts_epoch):
                self.stop(RESTART_SECONDS)
            try:
                if self.answers is None:
                    requests, ahead = tee(requests)
                    self.answers = self.ask_for(chain([request], ahead))
                answer = next(self.answers)
            except (OSError, EOFError, RuntimeError):
                # A signal to the whole group ends the fork server, which must not keep the run from saving.
                if not self.may_retry or self.are_alive():
                    raise
                log.info("the fork server's workers were lost; starting new ones")
                self.may_retry, requests = False, chain([request], requests)
                self.stop(STUCK_SECONDS)
                continue
            self.is_waiting = False
            if isinstance(answer.batch, InputError):
                raise answer.batch
            self.copies.note_own_changes(answer.changed, answer.advanced)
            starts_epoch = request.last
            yield request, answer.batch

    def ask_for(self, requests: Iterator[BatchRequest]) -> Iterator[Fetched]:
        self.requests.source = requests
        if self.loader is not None:
            return iter(self.loader)
        self.loader = torch.utils.data.DataLoader(
            BatchDataset(self.fetcher, batches_in_flight=self.count * PREFETCHED + 1),
            batch_size=None,
            sampler=self.requests,
            collate_fn=unchanged,
            num_workers=self.count,
            prefetch_factor=PREFETCHED,
            persistent_workers=True,
            pin_memory=self.pin,
            worker_init_fn=start_worker,
            multiprocessing_context=self.start_method,
            generator=torch.Generator(),  # or torch would draw from the global one
        )
        with signals_held(self.start_method):
            answers = iter(self.loader)
        self.copies.remember()
        return answers

    @contextmanager
    def setting_epoch(self, epoch: int) -> Iterator[None]:
        """Each worker calls `set_epoch` when it meets a new epoch, so that change needs no new workers."""
        is_new = epoch != self.fetcher.epochs.epoch
        if is_new and self.loader is not None and self.copies.are_stale(thorough=True):
            self.stop(RESTART_SECONDS)
        yield
        self.answers = None
        if is_new and self.loader is not None:
            self.copies.remember()

    def close(self) -> None:
        if self.loader is not None:
            self.stop(STUCK_SECONDS if self.is_waiting else CLOSING_SECONDS)
            self.copies.finish()

    def processes(self) -> list[multiprocessing.Process]:
        return processes_of(self.loader)

    def are_alive(self) -> bool:
        return bool(self.processes()) and all(process.is_alive() for process in self.processes())

    def stop(self, patience: float) -> None:
        loader, self.loader, self.answers = self.loader, None, None
        stop_workers(loader, patience)


def processes_of(loader: Any) -> list[multiprocessing.Process]:
    return getattr(getattr(loader, "_iterator", None), "_workers", [])


def stop_workers(loader: Any, patience: float) -> None:
    if processes := processes_of(loader):
        # torch would wait ten seconds for each worker that is stuck, and then leave it running.
        timer = threading.Timer(patience, kill, [processes])
        timer.start()
        try:
            with suppress(RuntimeError):  # torch's report of that kill
                # torch offers no other way to end persistent workers but the garbage collector.
                loader._iterator._shutdown_workers()
        finally:
            timer.cancel()
            timer.join()
    kill(processes)
    for process in processes:
        process.join()
        process.close()  # one whose fork server has died takes this as its parent's death


def kill(processes: list[multiprocessing.Process]) -> None:
    for process in processes:
        process.kill()


@contextmanager
def signals_held(start_method: str) -> Iterator[None]:
    """A process inherits blocked signals, so none ends a worker before `start_worker` ignores them.

    SIGURG, which interrupts a wait for data, is held too: a start that is cut short loses its workers.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGURG])
    try:
        if start_method != "fork":
            resource_tracker.ensure_running()  # now, as starting it unblocks signals
        if start_method == "forkserver":  # the server would pass blocked signals on to the user's processes
            signal.pthread_sigmask(signal.SIG_SETMASK, {*before, signal.SIGURG})
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class RequestSampler:
    """A sampler whose `source` can be replaced, so that the same workers serve every pass."""

    source: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.source


class BatchDataset(torch.utils.data.Dataset[Any]):
    """The dataset that torch's workers see: its index is a BatchRequest, and its item is a whole batch."""

    def __init__(self, fetcher: Fetcher, batches_in_flight: int) -> None:
        self.fetcher = fetcher
        self.batches_in_flight = batches_in_flight
        self.free_bytes = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else None
        self.fetched = 0

    def __getitem__(self, request: BatchRequest) -> Fetched:
        fetcher = self.fetcher
        self.fetched += 1
        try:
            if request.position.epoch != fetcher.epochs.epoch:
                fetcher.epochs.set(request.position.epoch)
            # Looking at batches 1, 2, 4, 8 and so on costs next to nothing.
            watch = Watch(fetcher.dataset, fetcher.collate) if self.fetched.bit_count() == 1 else None
            batch = fetcher(request)
            self.check_shared_memory(batch)
        except InputError as error:
            return Fetched(error, [], [])  # if it were raised, torch would add a traceback to its message
        changes = watch.changes() if watch else []
        return Fetched(batch, [one.path for one in changes], [one.path for one in changes if one.is_progress])

    def check_shared_memory(self, batch: Any) -> None:
        free, self.free_bytes = self.free_bytes, None  # so only the first batch is checked
        if free is not None and (needed := bytes_in(batch) * self.batches_in_flight) > free:
            raise InputError(
                f"the workers need about {(needed >> 20) + 1} MiB of shared memory, but {SHARED_MEMORY} has "
                f"{free >> 20} MiB free; enlarge it (Docker's --shm-size), or lower `num_workers`"
            )


def unchanged(value: Any) -> Any:
    return value


def start_worker(index: int) -> None:
    # Ctrl-C and schedulers signal every process, but the main one must finish its step and save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=exit_when_parent_dies, daemon=True).start()
    disable_opencv_threads()
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc would hand a batch's samples back to the system, and each page of the next would cost a fault."""
    set_malloc_limits(mmap_from=32 << 20, trim_from=256 << 20)


def exit_when_parent_dies() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
