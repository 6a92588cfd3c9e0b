"""The feed (source of batches) for a map-style dataset."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from itertools import chain, count, islice
from typing import Any

import torch

from concern.errors import InputError
from data.loading.contents import all_datasets_in, reachable_objects
from data.loading.feeds import Batch, DatasetFeed, EpochLength, Feed, batch_at
from data.loading.fetcher import EpochSetter, Fetcher, one_thread
from data.loading.model_use import device_to_seed
from data.loading.sampler import BatchRequest, Order, Position, Share
from data.loading.sharing import in_first_epoch
from data.loading.workers import Workers


class IndexedFeed(DatasetFeed):
    """Supplies the batches of a map-style dataset.

    Args:
        order: Gives the indices of each batch.
        fetcher: Loads and collates one batch.
        workers: The worker processes, or None to load in this process.
        training: For a validation feed, the training feed, which is paused during each validation.
    """

    epochs: EpochSetter
    epoch_length = EpochLength.COUNTED
    has_indices = True

    def __init__(
        self, order: Order, fetcher: Fetcher, workers: Workers | None, training: Feed | None = None
    ) -> None:
        """Supply batches whose indices come from `order`, loaded by `workers` or else in this process.

        For validation, `training` is the source of the training batches, which is paused meanwhile.
        """
        self.order = order
        self.fetcher = fetcher
        self.epochs = fetcher.epochs
        self.workers = workers
        self.training = training
        self.samples = order.samples()
        datasets = all_datasets_in(fetcher.dataset)
        self.initial_lengths = [
            (dataset, len(dataset)) for dataset in datasets if hasattr(dataset, "__len__")
        ]

    def batches_left(self, sample: int = 0) -> int | None:
        """Return how many batches an epoch has left after its first `sample` samples, or None if unknown."""
        return self.order.batches_left(sample)

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Return the endless training batches from `start` on. `share` selects this rank's part of each.

        Workers prefetch across the end of an epoch, unless `by_epoch` is set or the dataset has `set_epoch`.
        """
        # Workers must not fetch across a call of `set_epoch`, which may write to memory that they share.
        if by_epoch or self.epochs.datasets:
            return self.epoch_by_epoch(start, share)
        # All epochs are one sequence of requests, so that workers are already fetching when an epoch ends.
        starts = chain([start], map(Position, count(start.epoch + 1)))
        return self.fetch(chain.from_iterable(self.order.epoch(position, share) for position in starts))

    def epoch_by_epoch(self, start: Position, share: Share) -> Iterator[Batch]:
        """Yield the batches from `start` on, without prefetching across the end of an epoch.

        The dataset's `set_epoch` is called before each epoch. `share` selects this rank's part of each batch.
        """
        for epoch in count(start.epoch):
            self.set_epoch(epoch)
            yield from self.fetch(self.order.epoch(max(start, Position(epoch)), share))

    def first_epoch(self) -> Generator[Batch, None, None]:
        """Yield the batches of epoch 0 for a validation, with the training feed paused."""
        with in_first_epoch(self, self.training):
            yield from self.fetch(self.order.epoch(Position()))

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        """Yield this rank's batches of epoch 0 for distributed validation, without loading the others.

        Whole batches are dealt to the ranks round-robin, and `share` gives this rank and the world size. A
        rank that gets no batch in the last round yields None, so that all ranks yield the same number of
        times.
        """
        with in_first_epoch(self, self.training):
            yield from self.fetch(islice(self.order.epoch(Position()), share.rank, None, share.size))
        batches_in_last_round = (self.batches_left() or 0) % share.size
        if batches_in_last_round and share.rank >= batches_in_last_round:
            yield None

    def batch_of_sample(self, index: int) -> Batch:
        """Load a batch of just the sample at `index`, in this process and with the dataset at epoch 0."""
        with in_first_epoch(self, self.training):
            request, content = self.fetch_in_process(BatchRequest(Position(0, index), [index], last=False))
        return batch_at(request.position, content, request.indices, request.last, request.share)

    def set_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch` in this process, without that causing a restart of the workers."""
        if self.epochs.datasets:
            with self.workers.setting_epoch(epoch) if self.workers else nullcontext():
                self.epochs.set(epoch)

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        """Load and yield the batch for each request, using the workers if there are any.

        Raise an InputError if the dataset's length changes, which would make the requested indices wrong.
        """
        self.fetcher.device = device_to_seed(self.fetcher.dataset, self.fetcher.collate)
        answers = self.workers.fetch(requests) if self.workers else map(self.fetch_in_process, requests)
        dataset, size = self.fetcher.dataset, self.order.size
        # `is_loading` lets a stop signal interrupt the wait. This inlines `while_loading`, for speed.
        self.is_loading = True
        try:
            for (position, indices, is_last, share), content in answers:
                self.is_loading = False
                # The lengths of wrapped datasets are checked only at the end of each epoch.
                if len(dataset) != size or (is_last and len(self.initial_lengths) > 1):
                    self.require_same_lengths()
                yield batch_at(position, content, indices, is_last, share)
                self.is_loading = True
        except LookupError:  # A dataset that has shrunk would explain an IndexError.
            self.require_same_lengths()
            raise
        finally:
            self.is_loading = False

    def fetch_in_process(self, request: BatchRequest) -> tuple[BatchRequest, Any]:
        """Load a batch without workers, and return `(request, batch)`.

        torch is limited to one thread, as it is in a worker, so that float sums round the same way.
        """
        if torch.get_num_threads() == 1:
            return request, self.fetcher(request)
        with one_thread():
            return request, self.fetcher(request)

    def require_same_lengths(self) -> None:
        """Raise an InputError if the dataset, or one that it wraps, has changed length since `__init__`."""
        for dataset, length in self.initial_lengths:
            if len(dataset) != length:
                raise InputError(
                    f"the length of {type(dataset).__name__} changed from {length} to {len(dataset)}, but "
                    "the run's order and schedule rest on it; keep it fixed, or use an iterable dataset"
                )

    def is_safe_to_interrupt(self) -> bool:
        """Return whether a run would still resume exactly if it were stopped while loading a batch.

        Without workers, a half-loaded batch may already have advanced an object in the dataset that has a
        `state_dict`. Workers change only their own copies of the dataset.
        """
        if self.workers and self.workers.copies.can_be_renewed:
            return True
        return not any(
            hasattr(type(value), "state_dict") for _, value in reachable_objects(self.fetcher.dataset)
        )

    def close(self) -> None:
        if self.workers:
            self.workers.close()
