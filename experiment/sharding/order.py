"""Keeping the processes in step, since FSDP's messages do not say which block they are for.

If processes ran different blocks of one size, FSDP would silently join shards of different weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from concern.errors import InputError
from experiment.distributed.group import Group

T = TypeVar("T")

NO_BLOCK = -1  # A process sends this in place of a block's index when it needs no more blocks.
CHECKED_PASSES = 10
ADVICE = (
    "In training, every process must run the same blocks in the same order. Turn off what skips blocks at "
    "random, such as `layerdrop`, or name only modules that always run under `sharding.modules`"
)


class BlockOrderCheck:
    """A check that, in training, all processes run the same blocks in the same order.

    In the first passes, the processes compare each block before it runs, where a difference could hang them.
    In later passes they compare only a digest of the order, once after each pass.

    Args:
        names: The name of each block, by its index.
    """

    def __init__(self, names: list[str], group: Group) -> None:
        self.names = names
        self.group = group
        self.checked_passes_left = CHECKED_PASSES
        self.is_enabled = True
        self.digest = 0

    def before_block(self, index: int) -> None:
        """Record that block `index` runs next. In the first passes, raise InputError if processes differ."""
        self.digest = hash((self.digest, index))
        if not self.checked_passes_left:
            return
        indices = gather_number(index, self.group)
        for rank, rank_index in enumerate(indices):
            if rank_index != indices[0]:
                main_action = self.describe_action(indices[0])
                rank_action = self.describe_action(rank_index)
                raise InputError(f"process 0 {main_action} where process {rank} {rank_action}. {ADVICE}")

    def before_backward_of(self, index: int) -> None:
        """Record that the backward pass of block `index` runs next, as an index past the last block's."""
        self.before_block(len(self.names) + index)

    def after_pass(self) -> None:
        """End a forward pass of the model, and raise InputError if the processes ran different blocks."""
        self.before_block(NO_BLOCK)
        if self.checked_passes_left:
            self.checked_passes_left -= 1
        elif self.is_enabled:
            require_same_order(gather_number(self.digest, self.group))

    def stop_checking(self) -> None:
        """Make no more comparisons, so that the model can be called without labrig's messages."""
        self.checked_passes_left = 0
        self.is_enabled = False

    def describe_action(self, index: int) -> str:
        """Return words for what a process is about to do, given the index that it sent to the others."""
        if index == NO_BLOCK:
            return "ends its pass"
        if index >= len(self.names):
            return f"takes the gradient of `{self.names[index - len(self.names)]}`"
        return f"runs `{self.names[index]}`"


def require_same_order(digests: list[int]) -> None:
    """Raise InputError unless all processes have the same digest of the order in which they ran blocks."""
    if len(set(digests)) > 1:
        raise InputError(f"the processes ran different blocks of the sharded model in this step. {ADVICE}")


class ShardServer:
    """Serves this process's shards in validation and plots, where each process runs any blocks, or none.

    Before each block, all processes say which block they want, and then all take part in gathering each of
    those. A process with no batch left goes on serving its shards, so no batch has to be repeated.

    Args:
        running_blocks: The caller's live list of the indices of the blocks that this process is inside.
    """

    def __init__(self, blocks: list[Any], running_blocks: list[int], group: Group) -> None:
        self.blocks = blocks
        self.running_blocks = running_blocks
        self.group = group

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, then serve shards until every process has finished, and return the work's result."""
        result = work()
        while self.before_block(NO_BLOCK):
            pass
        return result

    def before_block(self, index: int) -> bool:
        """Gather block `index` for this process, and help gather the blocks that other processes want.

        Return whether any process wanted a block.
        """
        wanted_indices = set(gather_number(index, self.group)) - {NO_BLOCK}
        for wanted_index in sorted(wanted_indices):
            block = self.blocks[wanted_index]
            block.reshard()  # A process that still held the whole block would send nothing.
            block.unshard()
            if wanted_index != index and wanted_index not in self.running_blocks:
                block.reshard()
        return bool(wanted_indices)


def gather_number(number: int, group: Group) -> list[int]:
    """Return every process's `number`, in the order of the ranks. Every process must call this."""
    return [row[0] for row in group.all_gather_numbers([number])]
