"""Which samples make up each batch: a function of the seed and the position, so resuming is a seek."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from concern.seeding import generator


class Position(NamedTuple):
    """Counted in samples, so that it keeps its meaning when the batch size changes."""

    epoch: int = 0
    sample: int = 0


class Share(NamedTuple):
    """Which of several processes this is."""

    rank: int = 0
    size: int = 1

    def of(self, samples: int) -> range:
        """Its places in a batch. The earlier processes take any that are left over."""
        if self.size == 1:
            return range(samples)
        each, extra = divmod(samples, self.size)
        start = self.rank * each + min(self.rank, extra)
        length = each + 1 if self.rank < extra else each
        return range(start, start + length)


class BatchRequest(NamedTuple):
    """An order for one batch, or for one process's share of it."""

    position: Position
    indices: list[int]
    last: bool  # of its epoch
    share: Share = Share()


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

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        order, starts = self.order(position.epoch), self.starts(position.sample)
        for start in starts:
            indices = order[start : start + self.batch_size].tolist()
            yield BatchRequest(Position(position.epoch, start), indices, start == starts[-1], share)

    def all_epochs(self, start: Position, share: Share) -> Iterator[BatchRequest]:
        """One stream for all epochs, so that workers are already fetching the next when one ends."""
        yield from self.epoch(start, share)
        for epoch in count(start.epoch + 1):
            yield from self.epoch(Position(epoch), share)
