"""What the processes of a run tell each other. Every process must make the same calls in the same order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from concern.tensors import map_tensors
from data.loading.sampler import Share
from experiment.distributed.hangs import Pulse
from experiment.distributed.watchdog import Watchdog

T = TypeVar("T")

# A death shows at once, so this ends only a hang. The others wait while the main one builds, scores or saves.
MESSAGE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    channel: Any = None  # a Gloo process group, so that a message never waits for a GPU's queue
    watchdog: Watchdog | None = None
    pulse: Pulse = field(default_factory=Pulse)

    @property
    def is_main(self) -> bool:
        """The main process is the one that writes files."""
        return self.rank == 0

    @property
    def share(self) -> Share:
        return Share(self.rank, self.size)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do the work in the main process alone, and return its result in every process."""
        self.pulse.beat()
        if self.size == 1:
            return work()
        if self.is_main:
            result = work()
            dist.broadcast_object_list([portable(result)], 0, self.channel)
            return result
        received: list[Any] = [None]
        dist.broadcast_object_list(received, 0, self.channel)
        return received[0]

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """The others run the block after the main process, which may be filling a cache or downloading."""
        if not self.is_main:
            dist.barrier(self.channel)
        self.pulse.beat()
        yield
        self.pulse.beat()
        if self.is_main and self.size > 1:
            dist.barrier(self.channel)

    def gather(self, value: T) -> list[T]:
        """Every process's value in the main process, and an empty list in the others."""
        self.pulse.beat()
        if self.size == 1:
            return [value]
        values: Any = [None] * self.size if self.is_main else None
        dist.gather_object(portable(value), values, 0, self.channel)
        return values or []

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in all of them."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, portable(value), self.channel)
        return values

    def all_gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        """The same in one message, where each process has as many numbers."""
        if self.size == 1:
            return [numbers]
        rows = [torch.empty(len(numbers), dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(rows, torch.tensor(numbers), self.channel)
        return [row.tolist() for row in rows]

    def first_vote(self, vote: T | None) -> T | None:
        """The vote of the lowest rank that cast one, or None if all of them passed None."""
        if self.size == 1:
            return vote
        return next(iter(self.broadcast_and_vote((), vote)), None)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the main process's."""
        self.broadcast_and_vote(tensors, None)

    def broadcast_and_vote(self, tensors: Iterable[Tensor], vote: T | None) -> list[T]:
        """`broadcast`, and return the votes other than None in the order of the ranks.

        Every step ends with this, and a message costs more than its bytes. So one message carries both the
        CPU tensors and whether anyone voted. The votes themselves follow only if there are any.
        """
        if self.size == 1:
            return [] if vote is None else [vote]
        dense = [tensor.detach() for tensor in tensors if tensor.layout == torch.strided]
        dense.sort(key=lambda tensor: -tensor.itemsize)  # the widest first keeps each aligned in the bytes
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
        return [one for one in self.all_gather(vote) if one is not None]

    def exchange_with_main(self, packed: Tensor) -> None:
        """Fill `packed` with the main process's bytes, except the last: that becomes the largest of all.

        This takes two hops, where Gloo's all_reduce goes twice round a ring.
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
        if self.is_main:
            return
        for tensor, data in zip(tensors, packed.split([one.nbytes for one in tensors]), strict=True):
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


def wait_for(messages: list[Any]) -> None:
    for message in messages:
        message.wait()


def pack(tensors: list[Tensor]) -> Tensor:
    """The bytes of all the tensors, end to end."""
    by_dtype = groupby(tensors, lambda tensor: tensor.dtype)
    return torch.cat([torch.cat([one.flatten() for one in alike]).view(torch.uint8) for _, alike in by_dtype])


def portable(value: Any) -> Any:
    """`value`, ready to be pickled. As it is, a GPU tensor would be unpickled onto the sender's GPU."""
    return map_tensors(value, lambda tensor: tensor if tensor.is_cpu else DeviceTensor(tensor))  # type: ignore[arg-type,return-value]


@dataclass
class DeviceTensor:
    """Is unpickled as a tensor on the receiver's own device."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return to_own_device, (self.tensor.detach().cpu(), self.tensor.device.type)


def to_own_device(tensor: Tensor, device_type: str) -> Tensor:
    return tensor.to(device_type)
