"""Dividing a batch among the ranks of a distributed run."""

from typing import NamedTuple


class Share(NamedTuple):
    """A rank and the world size, which together determine that rank's part of each batch."""

    rank: int = 0
    size: int = 1

    def of(self, samples: int) -> range:
        """Return the range of positions that this rank loads from a batch of `samples` samples.

        If the batch does not divide evenly, the lowest ranks get one extra sample each. For example,
        `Share(rank=0, size=2).of(5)` is `range(0, 3)`.
        """
        if self.size == 1:
            return range(samples)
        per_rank, remainder = divmod(samples, self.size)
        start = self.rank * per_rank + min(self.rank, remainder)
        length = per_rank + 1 if self.rank < remainder else per_rank
        return range(start, start + length)
