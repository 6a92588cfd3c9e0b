"""A process's place in its group."""

from typing import NamedTuple


class Share(NamedTuple):
    """This process's rank and the world size, which decide its part of each batch."""

    rank: int = 0
    size: int = 1

    def of(self, samples: int) -> range:
        """Return the positions that this rank takes in a batch of `samples` samples.

        If the batch does not divide evenly, the lowest ranks take one more each.
        """
        if self.size == 1:
            return range(samples)
        per_rank, remainder = divmod(samples, self.size)
        start = self.rank * per_rank + min(self.rank, remainder)
        length = per_rank + 1 if self.rank < remainder else per_rank
        return range(start, start + length)
