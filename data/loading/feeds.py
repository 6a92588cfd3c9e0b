"""What a source of batches is, and the plainest two: a dataset with indices, and none at all."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from itertools import chain, count, islice
from typing import Any, NamedTuple, Protocol

import torch

from concern.errors import InputError
from data.loading.contents import contents, with_wrapped
from data.loading.fetcher import PLACEHOLDER_SAMPLE, EpochSetter, Fetcher, one_thread
from data.loading.sampler import BatchRequest, Order, Position, Share
from data.loading.workers import Workers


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


class Peers(Protocol):
    """The processes of a run."""

    @property
    def share(self) -> Share: ...

    def all_gather(self, value: Any) -> list[Any]: ...


class Alone:
    share = Share()

    def all_gather(self, value: Any) -> list[Any]:
        return [value]


ALONE = Alone()


class Feed(ABC):
    """What a DataLoader's settings become at run time: a source of batches that can start at any Position."""

    samples: int | None = None  # the number in an epoch, if known
    has_exact_length = True  # or else `samples` and `batches_left` are estimates
    epochs: EpochSetter | None = None
    training: "Feed | None" = None  # for a validation feed: the one whose work its passes interrupt

    def batches_left(self, sample: int = 0) -> int | None:
        """The number of batches from `sample` to the end of the epoch, if known."""
        return None

    @abstractmethod
    def first_epoch(self) -> Generator[Batch, None, None]:
        """The first epoch, for validation."""

    def first_batch(self) -> Batch:
        with closing(self.first_epoch()) as batches:
            return next(batches)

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

    def set_epoch(self, epoch: int) -> None:
        if self.epochs:
            self.epochs.set(epoch)

    @contextmanager
    def in_first_epoch(self) -> Iterator[None]:
        """Validation always reads epoch 0. A dataset that it shares with training is set back afterwards."""
        with ExitStack() as stack:
            for feed in self.training_feeds():
                stack.enter_context(feed.paused())
                if (own := self.epoch_keepers()) and own & feed.epoch_keepers():
                    stack.callback(feed.set_epoch_again)
            self.set_epoch(0)
            yield

    def training_feeds(self) -> list["Feed"]:
        return self.training.sources() if self.training else []

    def sources(self) -> list["Feed"]:
        """The feeds that each read one dataset for this one."""
        return [self]

    def streams(self) -> list[Any]:
        """The datasets whose state is a part of this feed's."""
        return []

    def paused(self) -> AbstractContextManager[None]:
        """Around other work that may use this feed's dataset, such as a validation."""
        return nullcontext()

    def set_epoch_again(self) -> None:
        if self.epochs and self.epochs.epoch is not None:
            self.set_epoch(self.epochs.epoch)

    def epoch_keepers(self) -> set[int]:
        """The ids of the objects that this feed's `set_epoch` may reach."""
        reached = contents(*self.epochs.datasets) if self.epochs else ()
        return {id(one) for _, one in reached if hasattr(type(one), "set_epoch")}

    def is_safe_to_interrupt(self) -> bool:
        """Whether a checkpoint is still exact after a batch was given up halfway."""
        return True

    def bookmark(self) -> Any:
        """Where the feed is, for `state_at`. It is taken at each step, so it must be cheap."""
        return None

    def state_at(self, bookmark: Any) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


class IndexedFeed(Feed):
    """Reads a map-style dataset, in workers if there are any."""

    epochs: EpochSetter

    def __init__(self, sampler: Order, fetcher: Fetcher, workers: Workers | None) -> None:
        self.sampler = sampler
        self.fetcher, self.epochs = fetcher, fetcher.epochs
        self.workers = workers
        self.samples = sampler.samples()
        self.lengths = [(one, len(one)) for one in with_wrapped(fetcher.dataset) if hasattr(one, "__len__")]

    def batches_left(self, sample: int = 0) -> int | None:
        return self.sampler.batches_left(sample)

    def first_epoch(self) -> Generator[Batch, None, None]:
        with self.in_first_epoch():
            yield from self.fetch(self.sampler.epoch(Position()))

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        with self.in_first_epoch():
            yield from self.fetch(islice(self.sampler.epoch(Position()), share.rank, None, share.size))
        in_last_round = (self.batches_left() or 0) % share.size
        if in_last_round and share.rank >= in_last_round:
            yield None

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        if self.epochs.datasets:
            return self.epoch_by_epoch(start, share)
        # One stream for all epochs, so that workers are already fetching the next when one ends.
        starts = chain([start], map(Position, count(start.epoch + 1)))
        return self.fetch(chain.from_iterable(self.sampler.epoch(one, share) for one in starts))

    def epoch_by_epoch(self, start: Position, share: Share) -> Iterator[Batch]:
        """Workers do not fetch across an epoch's end, as `set_epoch` may write to memory that they share."""
        for epoch in count(start.epoch):
            self.set_epoch(epoch)
            yield from self.fetch(self.sampler.epoch(max(start, Position(epoch)), share))

    def set_epoch(self, epoch: int) -> None:
        if self.epochs.datasets:
            with self.workers.setting_epoch(epoch) if self.workers else nullcontext():
                self.epochs.set(epoch)

    def single(self, index: int) -> Batch:
        """A batch of just this sample."""
        with self.in_first_epoch():
            request, content = self.fetch_in_process(BatchRequest(Position(0, index), [index], last=False))
        return batch_at(request.position, content, request.indices, request.last, request.share)

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        fetched = self.workers.fetch(requests) if self.workers else map(self.fetch_in_process, requests)
        dataset, size = self.fetcher.dataset, self.sampler.size
        try:
            for (position, indices, last, share), content in fetched:
                if len(dataset) != size or (last and len(self.lengths) > 1):
                    self.check_lengths()
                yield batch_at(position, content, indices, last, share)
        except LookupError:
            self.check_lengths()
            raise

    def is_safe_to_interrupt(self) -> bool:
        parts = contents(self.fetcher.dataset)
        return bool(self.workers) or not any(hasattr(type(one), "state_dict") for _, one in parts)

    def check_lengths(self) -> None:
        for dataset, length in self.lengths:
            if len(dataset) != length:
                raise InputError(
                    f"the length of {type(dataset).__name__} changed from {length} to {len(dataset)}, but "
                    "the run's order and schedule rest on it; keep it fixed, or use an iterable dataset"
                )

    def fetch_in_process(self, request: BatchRequest) -> tuple[BatchRequest, Any]:
        if torch.get_num_threads() == 1:
            return request, self.fetcher(request)
        with one_thread():
            return request, self.fetcher(request)

    def close(self) -> None:
        if self.workers:
            self.workers.close()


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
