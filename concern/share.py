"""A process's place in its group."""

from typing import NamedTuple


class Share(NamedTuple):
    """This process's rank and the world size, which decide its part of each batch."""

    rank: int = 0
    size: int = 1

    def of(self, samples: int) -> range:
        """This rank's slice of a batch of `samples`. The lowest ranks take any that are left over."""
        if self.size == 1:
            return range(samples)
        each, extra = divmod(samples, self.size)
        start = self.rank * each + min(self.rank, extra)
        length = each + 1 if self.rank < extra else each
        return range(start, start + length)
