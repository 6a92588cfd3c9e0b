"""Messages between the processes of a run. Every process must make the same calls in the same order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from concern.share import Share
from concern.tensors import map_tensors
from experiment.distributed.hangs import Heartbeat
from experiment.distributed.watchdog import Watchdog

T = TypeVar("T")

# A dead process is noticed at once, so this limit ends only a hang. It is long, because the other processes
# wait while the main process builds, scores or saves.
MESSAGE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    """The processes that run one experiment together. The default is a single process, which sends nothing.

    Args:
        channel: A Gloo process group for labrig's messages, so that they never wait for a GPU's queue.
        watchdog: What ends all processes when one fails.
        heartbeat: The record of this process's last progress, by which a hang is noticed.
    """

    rank: int = 0
    size: int = 1
    channel: Any = None
    watchdog: Watchdog | None = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def is_main(self) -> bool:
        """Whether this is the process of rank 0, which writes the files."""
        return self.rank == 0

    @property
    def share(self) -> Share:
        """The rank and the group's size, which decide this process's part of each batch."""
        return Share(self.rank, self.size)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do the work in the main process alone, and return its result in every process."""
        self.heartbeat.beat()
        if self.size == 1:
            return work()
        if self.is_main:
            result = work()
            dist.broadcast_object_list([prepare_for_sending(result)], 0, self.channel)
            return result
        received: list[Any] = [None]
        dist.broadcast_object_list(received, 0, self.channel)
        return received[0]

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block in the main process first, and only then in the other processes.

        The main process may be filling a cache or downloading.
        """
        if not self.is_main:
            dist.barrier(self.channel)
        self.heartbeat.beat()
        yield
        self.heartbeat.beat()
        if self.is_main and self.size > 1:
            dist.barrier(self.channel)

    def gather(self, value: T) -> list[T]:
        """Return every process's `value` in the main process, and an empty list in the other processes."""
        self.heartbeat.beat()
        if self.size == 1:
            return [value]
        values: Any = [None] * self.size if self.is_main else None
        dist.gather_object(prepare_for_sending(value), values, 0, self.channel)
        return values or []

    def all_gather(self, value: T) -> list[T]:
        """Return every process's `value`, in the order of the ranks, in all processes."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, prepare_for_sending(value), self.channel)
        return values

    def all_gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        """Return every process's `numbers`, in the order of the ranks, in all processes.

        This takes one message, where `all_gather` takes two. Each process must pass as many numbers.
        """
        if self.size == 1:
            return [numbers]
        rows = [torch.empty(len(numbers), dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(rows, torch.tensor(numbers), self.channel)
        return [row.tolist() for row in rows]

    def first_vote(self, vote: T | None) -> T | None:
        """Return the vote of the lowest rank that cast one, or None if every process passed None."""
        if self.size == 1:
            return vote
        votes = self.broadcast_and_vote((), vote)
        return votes[0] if votes else None

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors, in place, with the values that they have in the main process."""
        self.broadcast_and_vote(tensors, None)

    def broadcast_and_vote(self, tensors: Iterable[Tensor], vote: T | None) -> list[T]:
        """Overwrite the tensors with the main process's values, and return all processes' votes.

        The votes are in the order of the ranks, and those that are None are left out.

        Every step ends with this, and a message costs more than its bytes. So one message carries both the
        CPU tensors and whether anyone voted. The votes themselves follow only if there are any.
        """
        if self.size == 1:
            return [] if vote is None else [vote]
        dense = [tensor.detach() for tensor in tensors if tensor.layout == torch.strided]
        # With the widest dtype first, each tensor starts at a multiple of its item size in the packed bytes.
        dense.sort(key=lambda tensor: -tensor.itemsize)
        if on_device := [tensor for tensor in dense if not tensor.is_cpu]:
            packed = pack(on_device)
            dist.broadcast(packed, 0)
            self.unpack(packed, on_device)
        on_host = [tensor for tensor in dense if tensor.is_cpu]
        packed = pack([*on_host, torch.tensor(vote is not None)])
        self.exchange_with_main(packed)
        self.unpack(packed[:-1], on_host)
        if not packed[-1]:
            return []
        return [cast_vote for cast_vote in self.all_gather(vote) if cast_vote is not None]

    def exchange_with_main(self, packed: Tensor) -> None:
        """Fill `packed` with the main process's bytes, except for the last byte, which is a flag.

        The flag becomes the largest of all processes' flags. This takes two hops, where Gloo's all_reduce
        goes twice round a ring.
        """
        if not self.is_main:
            flag = packed[-1:].clone()
            wait_for([dist.irecv(packed, 0, self.channel), dist.isend(flag, 0, self.channel)])
            return
        flags = packed[-1:].repeat(self.size, 1)
        wait_for([dist.irecv(flags[rank], rank, self.channel) for rank in range(1, self.size)])
        packed[-1] = flags.max()
        wait_for([dist.isend(packed, rank, self.channel) for rank in range(1, self.size)])

    def unpack(self, packed: Tensor, tensors: list[Tensor]) -> None:
        """Copy the bytes that `pack` joined back into the tensors. The main process has them already."""
        if self.is_main:
            return
        parts = packed.split([tensor.nbytes for tensor in tensors])
        for tensor, data in zip(tensors, parts, strict=True):
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


def wait_for(messages: list[Any]) -> None:
    """Wait until all the asynchronous sends and receives have finished."""
    for message in messages:
        message.wait()


def pack(tensors: list[Tensor]) -> Tensor:
    """Return one uint8 tensor that holds the bytes of all the tensors, end to end."""
    parts = []
    for _, same_dtype in groupby(tensors, lambda tensor: tensor.dtype):
        parts.append(torch.cat([tensor.flatten() for tensor in same_dtype]).view(torch.uint8))
    return torch.cat(parts)


def prepare_for_sending(value: Any) -> Any:
    """Return `value` with each GPU tensor wrapped, so that it is unpickled onto the receiver's GPU.

    A bare GPU tensor would be unpickled onto the sender's GPU.
    """
    return map_tensors(value, lambda tensor: tensor if tensor.is_cpu else DeviceTensor(tensor))  # type: ignore[arg-type,return-value]


@dataclass
class DeviceTensor:
    """A wrapper that is unpickled as a plain tensor on the current device of the receiving process."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return to_current_device, (self.tensor.detach().cpu(), self.tensor.device.type)


def to_current_device(tensor: Tensor, device_type: str) -> Tensor:
    """Return `tensor` on this process's current device of the given type, such as "cuda"."""
    return tensor.to(device_type)
