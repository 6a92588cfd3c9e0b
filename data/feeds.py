"""The sources of batches: a dataset with indices, one that is read in order, and none at all."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any, NamedTuple

import torch

from concern.errors import InputError
from concern.roles import Collator
from concern.seeding import seed_globals
from data.fetcher import PLACEHOLDER_SAMPLE, Fetcher, one_thread
from data.sampler import BatchRequest, Position, Sampler, Share
from data.workers import Workers

log = logging.getLogger("labrig")


class Batch(NamedTuple):
    content: Any  # what the collate function returned
    samples: list[int] | range  # this rank's indices in the dataset, or its places in a stream
    total: int  # the number of samples over all ranks
    epoch: int
    after: Position  # where the next batch starts


def batch_at(position: Position, content: Any, samples: list[int] | range, last: bool, share: Share) -> Batch:
    epoch, sample = position
    places = share.of(len(samples))
    after = Position(epoch + 1) if last else Position(epoch, sample + len(samples))
    return Batch(content, samples[places.start : places.stop], len(samples), epoch, after)


class Feed(ABC):
    """What a DataLoader's settings become at run time: a source of batches that can start at any Position."""

    samples: int | None = None  # the number in an epoch, if known

    def batches_left(self, sample: int = 0) -> int | None:
        """The number of batches from `sample` to the end of the epoch, if known."""
        return None

    @abstractmethod
    def first_epoch(self) -> Generator[Batch, None, None]:
        """The first epoch, for validation."""

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        """The first epoch, with whole batches going to the ranks in turn.

        A rank that is left without one in the last round gets None, so all ranks yield equally often.
        """
        with closing(self.first_epoch()) as batches:
            while one_round := list(islice(batches, share.size)):
                yield one_round[share.rank] if share.rank < len(one_round) else None

    @abstractmethod
    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        """For training: this rank's share of every batch from `start` on, without end."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


class IndexedFeed(Feed):
    """Reads a map-style dataset, in workers if there are any."""

    def __init__(self, sampler: Sampler, fetcher: Fetcher, workers: Workers | None) -> None:
        self.sampler = sampler
        self.fetcher = fetcher
        self.workers = workers
        self.samples = min(sampler.size, len(sampler.starts()) * sampler.batch_size)

    def batches_left(self, sample: int = 0) -> int:
        return len(self.sampler.starts(sample))

    def first_epoch(self) -> Generator[Batch, None, None]:
        yield from self.fetch(self.sampler.epoch(Position()))

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        yield from self.fetch(islice(self.sampler.epoch(Position()), share.rank, None, share.size))
        in_last_round = self.batches_left() % share.size
        if in_last_round and share.rank >= in_last_round:
            yield None

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        return self.fetch(self.sampler.all_epochs(start, share))

    def single(self, index: int) -> Batch:
        """A batch of just this sample."""
        request, content = self.fetch_in_process(BatchRequest(Position(0, index), [index], last=False))
        return batch_at(request.position, content, request.indices, request.last, request.share)

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        fetched = self.workers.fetch(requests) if self.workers else map(self.fetch_in_process, requests)
        for request, content in fetched:
            yield batch_at(request.position, content, request.indices, request.last, request.share)

    def fetch_in_process(self, request: BatchRequest) -> tuple[BatchRequest, Any]:
        if torch.get_num_threads() == 1:
            return request, self.fetcher(request)
        with one_thread():
            return request, self.fetcher(request)

    def close(self) -> None:
        if self.workers:
            self.workers.close()


class StreamFeed(Feed):
    """Reads an iterable dataset in the main process, one batch ahead so as to know where an epoch ends.

    Each of several processes reads all of it, and keeps its share.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Collator,
        batch_size: int,
        drop_last: bool,
        seeds: tuple[int, str],
        max_batches: int | None,
    ) -> None:
        self.dataset = dataset
        self.collate = collate
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.seeds = seeds
        self.limit = max_batches * batch_size if max_batches else math.inf
        self.stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self.state: Any = (
            None  # the dataset's state_dict after the last batch yielded, without the read-ahead
        )
        if hasattr(dataset, "__len__"):
            self.samples = int(min(len(dataset), self.limit))

    def batches_left(self, sample: int = 0) -> int | None:
        if self.samples is None:
            return None
        end = self.samples
        if self.drop_last:
            end -= self.batch_size - 1  # no full batch can start later
        return len(range(sample, end, self.batch_size))

    def first_epoch(self) -> Generator[Batch, None, None]:
        # Every validation must read the same samples, wherever the last one stopped.
        before = self.snapshot()
        try:
            yield from self.epoch(Position(), Share())
        finally:
            if self.stateful:
                self.dataset.load_state_dict(before)

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        yield from self.epoch(start, share)
        for epoch in count(start.epoch + 1):
            yield from self.epoch(Position(epoch), share)

    def epoch(self, start: Position, share: Share) -> Iterator[Batch]:
        batches = self.read(start, share)
        ahead = next(batches, None)
        if ahead is None and not start.sample:
            raise InputError(
                f"{type(self.dataset).__name__} gave no batch of {self.batch_size} in epoch {start.epoch}; "
                "its __iter__ must start again once it is used up"
            )
        while ahead:
            position, content, size = ahead
            state = self.snapshot()
            ahead = next(batches, None)
            self.state = state if ahead else self.snapshot()
            yield batch_at(
                position, content, range(position.sample, position.sample + size), not ahead, share
            )

    def read(self, start: Position, share: Share) -> Iterator[tuple[Position, Any, int]]:
        # A dataset with a restored state is already at `start`. Any other is replayed up to it.
        sample = start.sample if self.state is not None else 0
        if sample < start.sample:
            name = type(self.dataset).__name__
            log.info(f"{name} has no state_dict: replaying {start.sample} samples of epoch {start.epoch}")
        seed_globals(*self.seeds, "open", start.epoch)
        with one_thread():
            iterator = iter(self.dataset)
        while sample < self.limit:
            replaying = sample < start.sample
            size = min(self.batch_size, start.sample - sample) if replaying else self.batch_size
            seed_globals(*self.seeds, "fetch", start.epoch, sample)
            with one_thread():
                samples = list(islice(iterator, size))
                if not samples or (self.drop_last and len(samples) < size):
                    return
                places = share.of(len(samples)) or PLACEHOLDER_SAMPLE
                content = None if replaying else self.collate(samples[places.start : places.stop])
            if not replaying:
                yield Position(start.epoch, sample), content, len(samples)
            sample += len(samples)

    def snapshot(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self.stateful else None

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        if self.stateful and state is not None:
            self.state = state
            self.dataset.load_state_dict(copy.deepcopy(state))


class SizeFeed(Feed):
    """For a model that draws its own samples: each batch is just the batch size, and there is one epoch."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def first_epoch(self) -> Generator[Batch, None, None]:
        yield from islice(self.all_epochs(Position()), 1)

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        own = len(share.of(self.batch_size) or PLACEHOLDER_SAMPLE)
        for sample in count(start.sample, self.batch_size):
            samples = range(sample, sample + self.batch_size)
            yield batch_at(Position(start.epoch, sample), own, samples, False, share)
