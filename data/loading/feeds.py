"""What the training loop and the evaluator ask of a source of batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from enum import Enum, auto
from itertools import count, islice
from typing import Any, NamedTuple, Protocol, TypeVar

from data.loading.fetcher import PLACEHOLDER_SAMPLE, EpochSetter
from data.loading.sampler import Position, Share

T = TypeVar("T")


class Batch(NamedTuple):
    """One process's share of a batch, and where that batch lies in the data."""

    content: Any  # what the collate function returned
    samples: list[int] | range  # this process's indices in the dataset, or its positions in a stream
    total: int  # the number of samples over all processes
    epoch: int
    after: Position  # where the next batch starts


def batch_at(
    position: Position, content: Any, samples: list[int] | range, is_last: bool, share: Share
) -> Batch:
    """Return the Batch that starts at `position`. `samples` are those of all processes together."""
    epoch, sample = position
    offsets = share.of(len(samples))
    after = Position(epoch + 1) if is_last else Position(epoch, sample + len(samples))
    return Batch(content, samples[offsets.start : offsets.stop], len(samples), epoch, after)


class Resumed(NamedTuple):
    """What the checkpoint that is resumed holds of a feed, and how many processes wrote it."""

    state: dict[str, Any] | None
    position: Position
    processes: int = 1


class Peers(Protocol):
    """The processes of a run, as far as loading data needs them."""

    @property
    def share(self) -> Share:
        """This process's rank, and the number of processes."""

    def all_gather(self, value: Any) -> list[Any]:
        """Return the value that each process gave, in the order of their ranks."""


class SingleProcess:
    """The Peers of a run that has one process."""

    share = Share()

    def all_gather(self, value: Any) -> list[Any]:
        return [value]


SINGLE_PROCESS = SingleProcess()


class EpochLength(Enum):
    """How far a feed's `samples` and `batches_left` can be trusted."""

    COUNTED = auto()  # labrig lists the indices of each epoch itself
    DECLARED = auto()  # the dataset or the file gives a length, and the data may still end elsewhere
    ESTIMATED = auto()  # the number of batches may differ from one epoch to the next


class Feed(ABC):
    """A source of batches that can start at any Position. A DataLoader's settings become one at run time."""

    samples: int | None = None  # the number in an epoch, if it is known
    epoch_length = EpochLength.DECLARED
    has_indices = False
    streams: Sequence[Any] = ()  # the datasets whose state is saved as a part of this feed's

    def batches_left(self, sample: int = 0) -> int | None:
        """Return the number of batches from `sample` to the end of the epoch, or None if it is unknown."""
        return None

    @abstractmethod
    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Yield this process's share of every training batch from `start` on, without end.

        With `by_epoch`, no batch of an epoch is fetched before the first of them is asked for.
        """

    @abstractmethod
    def first_epoch(self) -> Generator[Batch, None, None]:
        """Yield the whole batches of epoch 0, which is the one that validation reads."""

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        """Yield this process's batches of epoch 0, when the processes take whole batches in turn.

        A process that is left without a batch in the last round gets None, so all yield equally often.
        """
        with closing(self.first_epoch()) as batches:
            while batches_of_round := list(islice(batches, share.size)):
                yield batches_of_round[share.rank] if share.rank < len(batches_of_round) else None

    def first_batch(self) -> Batch:
        with closing(self.first_epoch()) as batches:
            return next(batches)

    def batch_of_sample(self, index: int) -> Batch:
        """Return a batch that holds just this sample. Only a feed that `has_indices` can."""
        raise NotImplementedError

    def snapshot(self) -> Any:
        """Return where the feed is, for `state_at`. This is called at each step, so it must be cheap."""
        return None

    def state_at(self, snapshot: Any) -> Any:
        """Return what a checkpoint needs, beside the Position, to go on from a snapshot."""
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Go on from what `state_at` returned. The state of another kind of feed is ignored."""

    def dataset_feeds(self) -> list["DatasetFeed"]:
        """Return the feeds that do this feed's reading, one for each dataset."""
        return []

    def close(self) -> None:  # noqa: B027
        """End any workers."""


class DatasetFeed(Feed):
    """A feed that reads one dataset. Its further methods let a validation or a stop interrupt it safely."""

    epochs: EpochSetter | None = None  # None if only workers call the dataset's `set_epoch`
    is_loading = False  # True while the feed makes a batch or waits for one, for a signal handler to read

    def dataset_feeds(self) -> list["DatasetFeed"]:
        return [self]

    def set_epoch(self, epoch: int) -> None:
        if self.epochs:
            self.epochs.set(epoch)

    def paused(self) -> AbstractContextManager[None]:
        """Return a context for other work that may use this feed's dataset, such as a validation."""
        return nullcontext()

    def is_safe_to_interrupt(self) -> bool:
        """Return whether a checkpoint is still exact after a batch was given up halfway."""
        return True

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Set `is_loading` for the duration of the block."""
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False

    def while_loading(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, with `is_loading` set while each is being made."""
        with self.loading():
            for item in items:
                self.is_loading = False
                yield item
                self.is_loading = True


class BatchSizeFeed(Feed):
    """The feed of a model that draws its own samples.

    Each batch is a number, and the one epoch never ends.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def first_epoch(self) -> Generator[Batch, None, None]:
        yield from islice(self.all_epochs(Position()), 1)

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        local_size = len(share.of(self.batch_size) or PLACEHOLDER_SAMPLE)
        for sample in count(start.sample, self.batch_size):
            samples = range(sample, sample + self.batch_size)
            yield batch_at(Position(start.epoch, sample), local_size, samples, False, share)
