"""Keeping the processes in step. FSDP's messages do not say which block they are for.

If processes ran different blocks of one size, it would silently join shards of different weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from concern.errors import InputError
from experiment.distributed.group import Group

T = TypeVar("T")

NONE = -1  # in place of a block's index: this process needs no more
CHECKED_PASSES = 10
ADVICE = (
    "In training, every process must run the same blocks in the same order. Turn off what skips blocks at "
    "random, such as `layerdrop`, or name only modules that always run under `sharding.modules`"
)


class SameOrder:
    """For training. The first passes compare each block before it runs, where a difference could hang.

    After them a digest of the order is compared, once after each pass.
    """

    def __init__(self, names: list[str], group: Group) -> None:
        self.names, self.group = names, group
        self.checks_left = CHECKED_PASSES
        self.is_checked = True
        self.digest = 0

    def before_block(self, index: int) -> None:
        self.digest = hash((self.digest, index))
        if self.checks_left:
            indices = [row[0] for row in self.group.all_gather_numbers([index])]
            if other := next((rank for rank, one in enumerate(indices) if one != indices[0]), None):
                first, second = self.action(indices[0]), self.action(indices[other])
                raise InputError(f"process 0 {first} where process {other} {second}. {ADVICE}")

    def before_backward_of(self, index: int) -> None:
        self.before_block(len(self.names) + index)

    def after_pass(self) -> None:
        self.before_block(NONE)
        if self.checks_left:
            self.checks_left -= 1
        elif self.is_checked:
            require_same([row[0] for row in self.group.all_gather_numbers([self.digest])])

    def stop_checking(self) -> None:
        self.checks_left, self.is_checked = 0, False

    def action(self, index: int) -> str:
        if index == NONE:
            return "ends its pass"
        is_backward, block = divmod(index, len(self.names))
        return f"{'takes the gradient of' if is_backward else 'runs'} `{self.names[block]}`"


def require_same(digests: list[int]) -> None:
    if len(set(digests)) > 1:
        raise InputError(f"the processes ran different blocks of the sharded model in this step. {ADVICE}")


class Lending:
    """For validation and plots, where each process runs whichever blocks it needs, or none.

    Before each block, all say which one they want. All then take part in gathering each of those.
    """

    def __init__(self, blocks: list[Any], running: list[int], group: Group) -> None:
        self.blocks, self.running, self.group = blocks, running, group

    def run(self, work: Callable[[], T]) -> T:
        result = work()
        while self.before_block(NONE):
            pass
        return result

    def before_block(self, index: int) -> bool:
        """Returns whether any process wanted a block."""
        wanted = {row[0] for row in self.group.all_gather_numbers([index])} - {NONE}
        for one in sorted(wanted):
            self.blocks[one].reshard()  # a process that still held it would send nothing
            self.blocks[one].unshard()
            if one != index and one not in self.running:
                self.blocks[one].reshard()
        return bool(wanted)
