"""FSDP's two messages on a CPU, in less memory and time than torch takes for them over Gloo.

Gloo gathers into a copy of the whole block, and for a reduce-scatter sums all of another. glibc reuses
little of the memory that such copies free, so a process would soon hold several times the whole model.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from concern.memory import set_malloc_limits

RETURNED_BYTES = 4 << 20  # an allocation of this size goes back to the system when it is freed


def use_lean_messages(units: list[Any]) -> None:
    set_malloc_limits(mmap_from=RETURNED_BYTES, trim_from=16 * RETURNED_BYTES)
    pool = Pool()
    for unit in units:
        unit.set_custom_all_gather(AllGather(pool))
        unit.set_custom_reduce_scatter(ReduceScatter(pool))


class Pool:
    """Memory for messages. It is used again, since each fresh page costs a fault."""

    def __init__(self) -> None:
        self.free: list[mmap.mmap] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if not (length := math.prod(size) * dtype.itemsize):
            return torch.empty(size, dtype=dtype)
        memory = self.take(length)
        view = memoryview(memory)[:length]
        weakref.finalize(view, self.free.append, memory)  # once no tensor uses it
        return torch.frombuffer(view, dtype=dtype).view(size)

    def take(self, length: int) -> mmap.mmap:
        """One buffer serves sizes within a factor of two, so the pool stays small however many there are."""
        similar = [one for one in self.free.copy() if length / 2 < len(one) < 2 * length]
        if similar:
            self.free.remove(memory := min(similar, key=lambda one: (len(one) < length, len(one))))
            if len(memory) >= length:
                return memory
        return mmap.mmap(-1, length, mmap.MAP_PRIVATE)


class AllGather:
    def __init__(self, pool: Pool) -> None:
        self.allocate = pool.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1).unbind()
        parts[group.rank()].copy_(input_tensor)
        sending = [
            dist.broadcast(one, group=group, group_src=rank, async_op=True) for rank, one in enumerate(parts)
        ]
        for message in filter(None, sending):
            message.wait()


class ReduceScatter:
    """Always a sum, as `shard_model` asks of FSDP."""

    def __init__(self, pool: Pool) -> None:
        self.allocate = pool.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        received = self.allocate(input_tensor.shape, dtype=input_tensor.dtype, device=input_tensor.device)
        dist.all_to_all_single(received, input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), 0, out=output_tensor)
