"""Controlling what `get_worker_info()` reports to an iterable dataset, and detecting calls of it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import update_wrapper
from types import FrameType
from typing import Any

import torch

from concern.seeding import derive_seed
from data.loading.streams.reader import StreamReader

ORIGINAL_GET_WORKER_INFO = torch.utils.data.get_worker_info
# These packages call `get_worker_info` for their own purposes: torch to collate, and `datasets` to shard.
IGNORED_CALLERS = ("torch", "datasets")


class AskedForWorkerInfo(BaseException):
    """Signals that an iterable dataset called `get_worker_info`, and so may shard itself by worker.

    It derives from BaseException, so that an `except Exception` in the dataset does not catch it.
    """


def no_worker_info() -> None:
    """Return None, as `get_worker_info` does in the main process. This replaces it to hide a worker."""


def set_worker_info(reader: StreamReader, part: tuple[int, Any] | None) -> None:
    """Make torch's `get_worker_info()` in this worker report `part`, a pair `(id, num_workers)`.

    The iterable dataset chooses its shard from those values. torch would count only the workers of one loader
    on one rank, and has no public way to change that.

    If `part` is None, the worker reads the whole dataset, and `get_worker_info` is patched to return None.
    The dataset then shuffles just as it would without workers.
    """
    worker_id, worker_count = part or (0, 1)
    seed = derive_seed(*reader.seeds) >> 1  # The shift makes it fit in an int64, as torch's own seed does.
    fields = {"id": worker_id, "num_workers": worker_count, "seed": seed, "dataset": reader.dataset}
    for name, value in fields.items():
        object.__setattr__(ORIGINAL_GET_WORKER_INFO(), name, value)  # torch's WorkerInfo is read-only.
    if part is None:
        torch.utils.data.get_worker_info = no_worker_info


def answer_hugging_face(answer: Callable[[], Any]) -> None:
    """Make `get_worker_info()` in this worker return `answer()` to the `datasets` library, and only to it."""

    def get_worker_info() -> Any:
        caller = getattr(inspect.currentframe(), "f_back", None)
        is_library = caller is not None and package_of(caller) == "datasets"
        return answer() if is_library else ORIGINAL_GET_WORKER_INFO()

    torch.utils.data.get_worker_info = get_worker_info


def package_of(frame: FrameType) -> str:
    """Return the top-level package of the code that a frame runs."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def detect_worker_info_calls(reader: StreamReader) -> StreamReader:
    """Make a call of `get_worker_info` raise AskedForWorkerInfo, until the first batch has been read.

    This detects whether an iterable dataset shards itself by worker. It installs a `sys.setprofile` hook,
    which sees the call under whatever name the function was imported. The error is raised at the call itself,
    so a dataset that makes the call first, as most do, has not consumed a sample.

    Return a copy of `reader` that removes the hook when it collates its first batch.
    """
    codes = (ORIGINAL_GET_WORKER_INFO.__code__, no_worker_info.__code__)
    earlier_profile = sys.getprofile()

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        """Raise AskedForWorkerInfo when code outside torch and `datasets` calls `get_worker_info`."""
        caller = frame.f_back if event == "call" and frame.f_code in codes else None
        if caller and package_of(caller) not in IGNORED_CALLERS:
            raise AskedForWorkerInfo

    def collate(samples: list[Any]) -> Any:
        """Remove the hook that detects `get_worker_info`, now that a batch has been read, and collate."""
        if sys.getprofile() is profile:
            sys.setprofile(earlier_profile)
        return reader.collate(samples)

    sys.setprofile(profile)
    return replace(reader, collate=update_wrapper(collate, reader.collate, assigned=(), updated=()))
