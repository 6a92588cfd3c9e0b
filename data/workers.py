"""Fetching batches in other processes, through torch's DataLoader."""

import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from concern.errors import InputError
from concern.tensors import bytes_in
from data.fetcher import Fetcher, disable_opencv_threads
from data.sampler import BatchRequest

log = logging.getLogger("labrig")

SHARED_MEMORY = Path("/dev/shm")
PREFETCHED = 2
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Processes that stay alive from one call of `fetch` to the next."""

    def __init__(self, fetcher: Fetcher, count: int, start_method: str | None, pin: bool) -> None:
        most = max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        if count > most:
            log.info(f"using {most} workers rather than {count}: one for each core")
            count = most
        self.requests = RequestSampler()
        self.loader: Any = torch.utils.data.DataLoader(
            BatchDataset(fetcher, batches_in_flight=count * PREFETCHED + 1),
            batch_size=None,
            sampler=self.requests,
            collate_fn=unchanged,
            num_workers=count,
            prefetch_factor=PREFETCHED,
            persistent_workers=True,
            pin_memory=pin,
            worker_init_fn=start_worker,
            multiprocessing_context=start_method,
            generator=torch.Generator(),  # or torch would draw from the global one
        )

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[tuple[BatchRequest, Any]]:
        self.requests.source = requests
        for request, batch in self.loader:
            if isinstance(batch, InputError):
                raise batch
            yield request, batch

    def close(self) -> None:
        # torch offers no way to end persistent workers but to wait for the garbage collector.
        if (iterator := self.loader._iterator) is not None:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()  # one that is stuck ignores the SIGTERM that torch sent
                worker.join()
            self.loader._iterator = None  # so that a later `fetch` starts new ones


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

    def __getitem__(self, request: BatchRequest) -> tuple[BatchRequest, Any]:
        try:
            batch = self.fetcher(request)
            self.check_shared_memory(batch)
        except InputError as error:
            return request, error  # if it were raised, torch would add a traceback to its message
        return request, batch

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
    threading.Thread(target=exit_when_parent_dies, daemon=True).start()
    disable_opencv_threads()


def exit_when_parent_dies() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
