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
    """A training feed that decides at the first batch whether to split its iterable dataset among workers.

    It waits until then because hooks may still have to prepare the dataset. Every call is delegated to
    `self.feed`, which is the feed that was tried last.

    Args:
        whole_feed: The feed that reads the dataset whole, which serves until the decision.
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
        self.reader = reader
        self.feed = whole_feed
        self.detects_worker_info = detects_worker_info
        self.feeds_to_try = feeds_to_try
        self.samples = None if by_rank else whole_feed.samples
        self.streams = whole_feed.streams

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Find the first feed that can give a batch of the iterable dataset, and yield its batches forever.

        The arguments are passed on to that feed.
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
        """Yield the feeds to try for reading `epoch`. No dry run is made unless its result is needed."""
        if self.detects_worker_info:
            yield self.feed
        yield from self.feed.while_loading(self.feeds_to_try(epoch))

    def batches_left(self, sample: int = 0) -> int | None:
        """Return how many batches an epoch has left after its first `sample` samples, or None if unknown."""
        return None if self.samples is None else self.feed.batches_left(sample)

    def first_epoch(self) -> Generator[Batch, None, None]:
        return self.feed.first_epoch()

    def snapshot(self) -> Any:
        return self.feed.snapshot()

    def state_at(self, snapshot: Any) -> Any:
        """Return the data-loading state for a checkpoint, as of an earlier `snapshot()`.

        `snapshot` is None if no batch has been read. The state then records that the split is still
        undecided.
        """
        if snapshot is None:
            # Saving the stream's state anyway makes a state that cannot be saved fail early.
            return {UNREAD_KEY: StreamFeed(self.reader).state_at(None)}
        return self.feed.state_at(snapshot)

    def dataset_feeds(self) -> list[DatasetFeed]:
        return [self.feed]

    def close(self) -> None:
        self.feed.close()
