"""The training feed (source of batches) for a stream (iterable dataset) that may or may not get split."""

from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

from data.loading.feeds import Batch, DatasetFeed, Feed
from data.loading.sampler import Position, Share
from data.loading.streams.feed import StreamFeed
from data.loading.streams.overlap import PartsOverlap
from data.loading.streams.reader import StreamReader
from data.loading.streams.state import UNREAD_KEY
from data.loading.streams.worker_info import AskedForWorkerInfo


class UndecidedFeed(Feed):
    """A source of training batches that decides at the first batch whether to shard its iterable dataset.

    It waits until then because hooks may still have to prepare the dataset. Every call is delegated to
    `self.feed`, which is the feed (source of batches) that was tried last.

    Args:
        whole_feed: The feed that reads the dataset without sharding it. It is used until the decision.
        detects_worker_info: Whether `whole_feed` raises AskedForWorkerInfo if the dataset may shard itself.
            If so, it is tried before any other feed.
        feeds_to_try: Takes the first epoch's number, and yields the other feeds to try, in order.
        by_rank: Whether the dataset shards itself by rank, so that its `len` says nothing about an epoch.
    """

    def __init__(
        self,
        reader: StreamReader,
        whole_feed: DatasetFeed,
        detects_worker_info: bool,
        feeds_to_try: Callable[[int], Iterator[DatasetFeed]],
        by_rank: bool,
    ) -> None:
        """Start with `whole_feed`, which reads the iterable dataset unsharded, until the first batch."""
        self.reader = reader
        self.feed = whole_feed
        self.detects_worker_info = detects_worker_info
        self.feeds_to_try = feeds_to_try
        self.samples = None if by_rank else whole_feed.samples
        self.streams = whole_feed.streams

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Yield training batches forever, from the first way of reading the iterable dataset that works.

        Each candidate feed (source of batches) is asked for a batch. It is dropped if its workers' shards
        overlap, or if it reads the dataset unsharded and the dataset calls `get_worker_info`. The arguments
        are passed on to the feed.
        """
        for feed in self.candidates(start.epoch):
            self.feed = feed
            batches = feed.all_epochs(start, share, by_epoch)
            try:
                first = next(batches)
            except (AskedForWorkerInfo, PartsOverlap):
                feed.close()
            else:
                yield from chain([first], batches)
                return

    def candidates(self, epoch: int) -> Iterator[DatasetFeed]:
        """Yield the feeds (sources of batches) to try for reading the iterable dataset from `epoch` on.

        They are made lazily, so that no dry run of the dataset happens unless its result is needed.
        """
        if self.detects_worker_info:
            yield self.feed
        yield from self.feed.while_loading(self.feeds_to_try(epoch))

    def read_ahead(self, batch: Batch) -> Batch:
        return self.feed.read_ahead(batch)

    def batches_left(self, sample: int = 0) -> int | None:
        """Return how many batches an epoch has left after its first `sample` samples, or None if unknown."""
        return None if self.samples is None else self.feed.batches_left(sample)

    def first_epoch(self) -> Generator[Batch, None, None]:
        """Return the batches of epoch 0, from the feed (source of batches) that is currently chosen."""
        return self.feed.first_epoch()

    def snapshot(self) -> Any:
        """Return a marker of how far the data has been read, which `state_at` turns into saved state."""
        return self.feed.snapshot()

    def state_at(self, snapshot: Any) -> Any:
        """Return the data-loading state for a checkpoint, as of an earlier `snapshot()`.

        `snapshot` is None if no batch has been read. The state then records that it is still undecided
        whether to shard the iterable dataset among workers.
        """
        if snapshot is None:
            # Include the dataset's own state anyway, so that the run fails early if that cannot be saved.
            return {UNREAD_KEY: StreamFeed(self.reader).state_at(None)}
        return self.feed.state_at(snapshot)

    def dataset_feeds(self) -> list[DatasetFeed]:
        """Return a list of the one underlying feed (source of batches) that is currently chosen."""
        return [self.feed]

    def close(self) -> None:
        """Shut down any worker processes that load the data."""
        self.feed.close()
