"""What torch's `get_worker_info()` tells a stream in a worker, and seeing whether the stream asks."""

import sys
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from concern.seeding import derive_seed
from data.loading.streams.reader import StreamReader

TORCHS_FUNCTION = torch.utils.data.get_worker_info
# These call the function for their own ends: torch to collate, and Hugging Face to split by shards.
LIBRARIES_THAT_ASK = ("torch", "datasets")


class AskedForWorkerInfo(BaseException):
    """A stream called `get_worker_info`. The stream's own `except Exception` must not catch this."""


def no_worker_info() -> None:
    """Answer as `get_worker_info` does in the main process."""


def set_worker_info(reader: StreamReader, part: tuple[int, int] | None) -> None:
    """Make `get_worker_info` in this worker name a part of the stream, given as its number and their count.

    torch would count only the workers of one loader in one process, and has no public way to change that. A
    worker that reads the whole stream is hidden, or the stream might shuffle otherwise than without workers.
    """
    number, parts = part or (0, 1)
    fields = {
        "id": number,
        "num_workers": parts,
        "seed": derive_seed(*reader.seeds) >> 1,
        "dataset": reader.dataset,
    }
    for name, value in fields.items():
        object.__setattr__(TORCHS_FUNCTION(), name, value)
    if part is None:
        torch.utils.data.get_worker_info = no_worker_info


def stop_at_worker_info(reader: StreamReader) -> StreamReader:
    """Return a reader that raises AskedForWorkerInfo if the stream asks before its first batch is complete.

    A profile function sees every call in this thread, under whatever name the function was imported. It
    raises at the call itself, so a stream that asks first, as most do, has not used up a sample.
    """
    codes = (TORCHS_FUNCTION.__code__, no_worker_info.__code__)
    earlier_profile = sys.getprofile()

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code in codes and frame.f_back:
            calling_package = frame.f_back.f_globals.get("__name__", "").partition(".")[0]
            if calling_package not in LIBRARIES_THAT_ASK:
                raise AskedForWorkerInfo

    def collate(samples: list[Any]) -> Any:
        if sys.getprofile() is profile:
            sys.setprofile(earlier_profile)
        return reader.collate(samples)

    sys.setprofile(profile)
    return replace(reader, collate=collate)
