"""Making the ranks agree on which block to gather, since FSDP's collectives do not identify the block.

If ranks ran different blocks of the same size, FSDP would silently join shards of different weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from concern.errors import InputError
from experiment.distributed.group import Group

T = TypeVar("T")

NO_BLOCK = -1  # A process sends this instead of a block's index when it needs no more blocks.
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
        """Prepare to check that all ranks run the FSDP-sharded blocks, called `names`, in the same order."""
        self.names = names
        self.group = group
        self.checked_passes_left = CHECKED_PASSES
        self.is_enabled = True
        self.digest = 0

    def before_block(self, index: int) -> None:
        """Record that FSDP block `index` runs next.

        During the first CHECKED_PASSES passes, also raise InputError if the ranks are about to run different
        blocks.
        """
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
        """Record that the backward pass of block `index` runs next.

        The number of blocks is added to the index, to distinguish the backward pass from the forward pass.
        """
        self.before_block(len(self.names) + index)

    def after_pass(self) -> None:
        """End a forward pass of the model, and raise InputError if the processes ran different blocks."""
        self.before_block(NO_BLOCK)
        if self.checked_passes_left:
            self.checked_passes_left -= 1
        elif self.is_enabled:
            require_same_order(gather_number(self.digest, self.group))

    def stop_checking(self) -> None:
        """Turn the check off, so that the model stays callable after labrig's process group is gone."""
        self.checked_passes_left = 0
        self.is_enabled = False

    def describe_action(self, index: int) -> str:
        """Describe, for an error message, what a rank is about to do, given the index that it reported."""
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
    """Lets each rank run different blocks of a sharded model, or none, during validation and plots.

    Before each block, the ranks exchange the indices of the blocks that they need, and all ranks take part in
    the all-gather of each of those blocks. A rank with no batch left goes on supplying its shards, so no
    batch has to be repeated as padding.

    Args:
        running_blocks: The indices of the blocks that are running on this rank. The caller keeps it up to
            date.
    """

    def __init__(self, blocks: list[Any], running_blocks: list[int], group: Group) -> None:
        self.blocks = blocks
        self.running_blocks = running_blocks
        self.group = group

    def run(self, work: Callable[[], T]) -> T:
        """Return `work()`, but first keep joining the other ranks' all-gathers until all have finished."""
        result = work()
        while self.before_block(NO_BLOCK):
            pass
        return result

    def before_block(self, index: int) -> bool:
        """Gather block `index` for this process, and help gather the blocks that other processes want.

        An `index` of NO_BLOCK means that this process needs none. Return whether any process wanted a block.
        """
        wanted_indices = set(gather_number(index, self.group)) - {NO_BLOCK}
        for wanted_index in sorted(wanted_indices):
            block = self.blocks[wanted_index]
            block.reshard()  # A rank that still had the block gathered would skip the all-gather.
            block.unshard()
            if wanted_index != index and wanted_index not in self.running_blocks:
                block.reshard()
        return bool(wanted_indices)


def gather_number(number: int, group: Group) -> list[int]:
    """Return every process's `number`, in the order of the ranks. Every process must call this."""
    return [row[0] for row in group.all_gather_numbers([number])]
