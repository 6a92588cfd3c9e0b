"""Which samples make up each batch: this depends only on the seed and position, so resuming replays none."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from concern.seeding import generator
from concern.share import Share


class Position(NamedTuple):
    """Counted in samples, so that it keeps its meaning when the batch size changes."""

    epoch: int = 0
    sample: int = 0


class BatchRequest(NamedTuple):
    """The dataset indices of one whole batch, and which rank's share of them to load."""

    position: Position
    indices: list[int]
    last: bool  # whether this is the last batch of its epoch
    share: Share = Share()


class Order(Protocol):
    size: int  # of the dataset

    def samples(self) -> int | None:
        """The number in an epoch."""

    def batches_left(self, sample: int) -> int | None: ...

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]: ...


@dataclass
class Sampler:
    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    weights: np.ndarray | None = None
    max_batches: int | None = None

    def order(self, epoch: int) -> np.ndarray:
        rng = generator(self.seed, "order", epoch)
        if self.weights is not None:
            return rng.choice(self.size, self.size, p=self.weights / self.weights.sum())
        return rng.permutation(self.size) if self.shuffle else np.arange(self.size)

    def starts(self, first: int = 0) -> range:
        """Where in an epoch each batch starts, from the sample `first` on."""
        end = min(self.size, self.max_batches * self.batch_size) if self.max_batches else self.size
        if self.drop_last:
            end -= self.batch_size - 1  # no full batch can start later
        return range(first, end, self.batch_size)

    def samples(self) -> int:
        return min(self.size, len(self.starts()) * self.batch_size)

    def batches_left(self, sample: int) -> int:
        return len(self.starts(sample))

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        order, starts = self.order(position.epoch), self.starts(position.sample)
        for start in starts:
            indices = order[start : start + self.batch_size].tolist()
            yield BatchRequest(Position(position.epoch, start), indices, start == starts[-1], share)
