"""Which samples make up each batch. Only the seed and the position decide, so a resume can skip ahead."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from concern.seeding import generator
from concern.share import Share


class Position(NamedTuple):
    """A position in the training data: the epoch, and how many of its samples have been read.

    It counts samples rather than batches, so that it stays valid when the batch size changes.
    """

    epoch: int = 0
    sample: int = 0


class BatchRequest(NamedTuple):
    """The dataset indices of one global batch. `share` says which rank's part of them to load."""

    position: Position
    indices: list[int]
    last: bool  # whether this is the last batch of its epoch
    share: Share = Share()


class Order(Protocol):
    """The order in which a map-style dataset is read, cut into batches. It is like a batch sampler."""

    size: int  # the length of the dataset

    def samples(self) -> int | None:
        """Return the number of samples in an epoch, or None if it is unknown."""

    def batches_left(self, sample: int) -> int | None:
        """Return how many batches an epoch has left after its first `sample` samples, or None if unknown."""

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Yield a request, with the dataset indices, for each batch from `position` to the epoch's end.

        `share` is copied into each request, and says which rank's part of the batch to load.
        """


@dataclass
class SeededOrder:
    """The sample order of a loader without a sampler: sequential, shuffled, or weighted with replacement."""

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    weights: np.ndarray | None = None
    max_batches: int | None = None

    def indices(self, epoch: int) -> np.ndarray:
        """Return the dataset's indices in the order of this epoch."""
        rng = generator(self.seed, "order", epoch)
        if self.weights is not None:
            return rng.choice(self.size, self.size, p=self.weights / self.weights.sum())
        return rng.permutation(self.size) if self.shuffle else np.arange(self.size)

    def batch_starts(self, first_sample: int = 0) -> range:
        """Return the sample offsets within an epoch at which batches start, from `first_sample` on."""
        end = min(self.size, self.max_batches * self.batch_size) if self.max_batches else self.size
        if self.drop_last:
            end -= self.batch_size - 1  # No full batch can start later.
        return range(first_sample, end, self.batch_size)

    def samples(self) -> int:
        return min(self.size, len(self.batch_starts()) * self.batch_size)

    def batches_left(self, sample: int) -> int:
        """Return how many batches an epoch has left after its first `sample` samples."""
        return len(self.batch_starts(sample))

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Yield a request, with the dataset indices, for each batch from `position` to the epoch's end.

        `share` is copied into each request, and says which rank's part of the batch to load.
        """
        indices = self.indices(position.epoch)
        starts = self.batch_starts(position.sample)
        for start in starts:
            batch = indices[start : start + self.batch_size].tolist()
            yield BatchRequest(Position(position.epoch, start), batch, start == starts[-1], share)
