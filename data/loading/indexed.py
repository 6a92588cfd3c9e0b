"""The feed for a dataset with indices."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from itertools import chain, count, islice
from typing import Any

import torch

from concern.errors import InputError
from data.loading.contents import contents, with_wrapped
from data.loading.feeds import Batch, DatasetFeed, EpochLength, Feed, batch_at
from data.loading.fetcher import EpochSetter, Fetcher, one_thread
from data.loading.sampler import BatchRequest, Order, Position, Share
from data.loading.sharing import in_first_epoch
from data.loading.workers import Workers


class IndexedFeed(DatasetFeed):
    """Reads a map-style dataset in the given order, in workers if there are any.

    Args:
        training: For a validation feed, the feed that its passes interrupt.
    """

    epochs: EpochSetter
    epoch_length = EpochLength.COUNTED
    has_indices = True

    def __init__(
        self, order: Order, fetcher: Fetcher, workers: Workers | None, training: Feed | None = None
    ) -> None:
        self.order = order
        self.fetcher = fetcher
        self.epochs = fetcher.epochs
        self.workers = workers
        self.training = training
        self.samples = order.samples()
        datasets = with_wrapped(fetcher.dataset)
        self.first_lengths = [(dataset, len(dataset)) for dataset in datasets if hasattr(dataset, "__len__")]

    def batches_left(self, sample: int = 0) -> int | None:
        return self.order.batches_left(sample)

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        # Workers must not fetch across a call of `set_epoch`, which may write to memory that they share.
        if by_epoch or self.epochs.datasets:
            return self.epoch_by_epoch(start, share)
        # All epochs are one sequence of requests, so that workers are already fetching when an epoch ends.
        starts = chain([start], map(Position, count(start.epoch + 1)))
        return self.fetch(chain.from_iterable(self.order.epoch(position, share) for position in starts))

    def epoch_by_epoch(self, start: Position, share: Share) -> Iterator[Batch]:
        """Yield every batch from `start` on, and fetch none of an epoch before the last epoch has ended."""
        for epoch in count(start.epoch):
            self.set_epoch(epoch)
            yield from self.fetch(self.order.epoch(max(start, Position(epoch)), share))

    def first_epoch(self) -> Generator[Batch, None, None]:
        with in_first_epoch(self, self.training):
            yield from self.fetch(self.order.epoch(Position()))

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        """Yield this process's batches of epoch 0, without loading those of the other processes."""
        with in_first_epoch(self, self.training):
            yield from self.fetch(islice(self.order.epoch(Position()), share.rank, None, share.size))
        batches_in_last_round = (self.batches_left() or 0) % share.size
        if batches_in_last_round and share.rank >= batches_in_last_round:
            yield None

    def batch_of_sample(self, index: int) -> Batch:
        with in_first_epoch(self, self.training):
            request, content = self.fetch_in_process(BatchRequest(Position(0, index), [index], last=False))
        return batch_at(request.position, content, request.indices, request.last, request.share)

    def set_epoch(self, epoch: int) -> None:
        if self.epochs.datasets:
            with self.workers.setting_epoch(epoch) if self.workers else nullcontext():
                self.epochs.set(epoch)

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        """Yield the batch for each request, and raise an InputError if the dataset's length changes."""
        answers = self.workers.fetch(requests) if self.workers else map(self.fetch_in_process, requests)
        dataset, size = self.fetcher.dataset, self.order.size
        self.is_loading = (
            True  # This does the work of `while_loading`, without a call for each batch.
        )
        try:
            for (position, indices, is_last, share), content in answers:
                self.is_loading = False
                if len(dataset) != size or (is_last and len(self.first_lengths) > 1):
                    self.require_same_lengths()
                yield batch_at(position, content, indices, is_last, share)
                self.is_loading = True
        except LookupError:
            self.require_same_lengths()
            raise
        finally:
            self.is_loading = False

    def fetch_in_process(self, request: BatchRequest) -> tuple[BatchRequest, Any]:
        """Return the request and its batch, which is made on one thread, as a worker would make it."""
        if torch.get_num_threads() == 1:
            return request, self.fetcher(request)
        with one_thread():
            return request, self.fetcher(request)

    def require_same_lengths(self) -> None:
        """Raise an InputError if the dataset, or one that it wraps, no longer has its first length."""
        for dataset, length in self.first_lengths:
            if len(dataset) != length:
                raise InputError(
                    f"the length of {type(dataset).__name__} changed from {length} to {len(dataset)}, but "
                    "the run's order and schedule rest on it; keep it fixed, or use an iterable dataset"
                )

    def is_safe_to_interrupt(self) -> bool:
        """Return False if loading half a batch in this process may have moved a state of the dataset."""
        if self.workers:
            return True
        return not any(hasattr(type(part), "state_dict") for _, part in contents(self.fetcher.dataset))

    def close(self) -> None:
        if self.workers:
            self.workers.close()
