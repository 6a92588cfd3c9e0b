"""Observing whether a stream (iterable dataset) divides its samples by `get_worker_info().num_workers`.

A call of `get_worker_info` does not show that, since a stream may make the call only to seed a generator or
to log a message. But no stream can divide its samples without computing with the number of workers.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from concern.digests import digest
from concern.seeding import generator_states, seed_globals
from data.loading.contents import outermost_with_method
from data.loading.fetcher import reduce_with_users_files
from data.loading.streams.reader import StreamReader
from data.loading.streams.worker_info import answer_hugging_face, set_worker_info

log = logging.getLogger("labrig")

PRETENDED_WORKERS = 2  # In the dry run, `get_worker_info()` tells the dataset that there are this many.


class WorkerCountUse(NamedTuple):
    """What an iterable dataset did with `num_workers` before it had made its first batch."""

    is_used: bool  # whether its own code computed with the number
    is_after_draws: bool  # whether it had drawn from a global random generator by then
    digests: list[int] | None  # checksums of the batch's samples, or None if the batch was not completed
    is_used_by_library: bool = False  # whether a Hugging Face stream inside it asked for the number


class UsedWorkerCount(BaseException):
    """Stops a dataset that computes with an ObservedWorkerCount, before the dataset consumes any sample.

    It derives from BaseException, so that an `except Exception` in the dataset does not catch it.
    """


class ObservedWorkerCount:
    """A stand-in for `num_workers`, which records when an iterable dataset first computes with it.

    It compares and prints like the number 2. It is not a subclass of `int`, since Python would use such a
    value in a slice or a range without calling any of its methods.
    """

    def __init__(self) -> None:
        """Create a stand-in for `num_workers`, and note the random state, to detect later random draws."""
        self.generators_at_start = digest(generator_states())
        self.is_used = False
        self.is_after_draws = False

    def record_use(self) -> None:
        """Record the dataset's first use of `num_workers`, and whether it drew random numbers before that."""
        if not self.is_used:
            self.is_used = True
            self.is_after_draws = digest(generator_states()) != self.generators_at_start

    def stop_dataset(self, *operands: Any) -> NoReturn:
        """Record that the dataset computes with the number of workers, and raise UsedWorkerCount."""
        self.record_use()
        raise UsedWorkerCount

    __index__ = __float__ = __neg__ = stop_dataset
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __divmod__ = stop_dataset
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rdivmod__ = stop_dataset

    def __int__(self) -> int:
        """Record that the dataset used `num_workers`, and return the number that this stand-in imitates.

        The dataset is not stopped, since `"%d"` in a mere log message calls this too.
        """
        self.record_use()
        return PRETENDED_WORKERS

    def __eq__(self, other: object) -> bool:
        """Answer `num_workers == other` for a dataset in a dry run, as if there were two workers."""
        return other == PRETENDED_WORKERS

    def __hash__(self) -> int:
        """Hash like the number that this stand-in for `num_workers` imitates."""
        return hash(PRETENDED_WORKERS)

    def __lt__(self, other: int) -> bool:
        """Answer `num_workers < other` for a dataset in a dry run, as if there were two workers."""
        return other > PRETENDED_WORKERS

    def __le__(self, other: int) -> bool:
        """Answer `num_workers <= other` for a dataset in a dry run, as if there were two workers."""
        return other >= PRETENDED_WORKERS

    def __gt__(self, other: int) -> bool:
        """Answer `num_workers > other` for a dataset in a dry run, as if there were two workers."""
        return other < PRETENDED_WORKERS

    def __ge__(self, other: int) -> bool:
        """Answer `num_workers >= other` for a dataset in a dry run, as if there were two workers."""
        return other <= PRETENDED_WORKERS

    def __repr__(self) -> str:
        """Print like the number that this stand-in for `num_workers` imitates, as in a dataset's log."""
        return repr(PRETENDED_WORKERS)

    def __format__(self, specification: str) -> str:
        """Format like the number that this stand-in for `num_workers` imitates, as in an f-string."""
        return format(PRETENDED_WORKERS, specification)


@dataclass
class WorkerCountObserver(torch.utils.data.IterableDataset[WorkerCountUse]):
    """Runs an iterable dataset in a throwaway worker, to see whether it computes with `num_workers`.

    `get_worker_info()` gives the dataset `worker_id` as its `id`, and an ObservedWorkerCount as
    `num_workers`.
    """

    reader: StreamReader
    epoch: int
    worker_id: int

    def __iter__(self) -> Iterator[WorkerCountUse]:
        """In the worker, try to read the dataset's first batch, and yield what it did with `num_workers`."""
        seed_globals(*self.reader.seeds, "open", self.epoch)
        worker_count = ObservedWorkerCount()
        set_worker_info(self.reader, (self.worker_id, worker_count))
        library_calls = []

        def answer_library() -> SimpleNamespace:
            """Give Hugging Face's streams a real number, so that only the dataset's own code is observed."""
            library_calls.append(digest(generator_states()) != worker_count.generators_at_start)
            return SimpleNamespace(id=self.worker_id, num_workers=PRETENDED_WORKERS)

        answer_hugging_face(answer_library)
        digests = None
        try:
            for dataset in outermost_with_method("set_epoch", self.reader.dataset):
                dataset.set_epoch(self.epoch)
            samples = islice(self.reader.dataset, self.reader.batch_size)
            digests = [digest(sample, thorough=True) for sample in samples]
        except (UsedWorkerCount, Exception) as error:
            # Some code rejects the stand-in with an error of its own, as `itertools.islice` does. If the
            # dataset is broken instead, the real reading will say so.
            log.debug(f"{self.reader.name} stopped at the number of workers: {error!r}")
            worker_count.record_use()
        is_after_draws = worker_count.is_after_draws or any(library_calls[:1])
        yield WorkerCountUse(worker_count.is_used, is_after_draws, digests, bool(library_calls))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this object so that a spawned worker can import the user's files before it unpickles it."""
        return reduce_with_users_files(self)
