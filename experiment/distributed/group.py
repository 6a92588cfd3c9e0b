"""What the processes of a run tell each other. Every process must make the same calls in the same order."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from concern.tensors import map_tensors
from data.sampler import Share

if TYPE_CHECKING:
    from experiment.distributed.watch import Watch

T = TypeVar("T")


def is_launched() -> bool:
    """Whether this process is one of a group, as under torchrun."""
    return is_connected() or {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def is_connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_place() -> Share:
    """This process's rank and the size of its group, which are known before it has joined."""
    if is_connected():
        return Share(dist.get_rank(), dist.get_world_size())
    return Share(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched() else Share()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", own_place().rank)) if is_launched() else 0


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    channel: Any = None  # always Gloo, so that a vote never waits for a GPU's queue
    watch: "Watch | None" = None

    @property
    def is_first(self) -> bool:
        """The first process is the one that writes."""
        return self.rank == 0

    @property
    def share(self) -> Share:
        return Share(self.rank, self.size)

    def first_does(self, work: Callable[[], T]) -> T:
        """Do the work in the first process alone, and give all its result."""
        if self.size == 1:
            return work()
        result = work() if self.is_first else None
        box: list[Any] = [portable(result)]
        dist.broadcast_object_list(box, 0, self.channel)
        return result if self.is_first else box[0]  # type: ignore[return-value]

    def first_leads(self, work: Callable[[], T]) -> T:
        """All do the work, but the rest wait for the first, which may be filling a cache or downloading."""
        if not self.is_first:
            dist.barrier(self.channel)
        result = work()
        if self.is_first and self.size > 1:
            dist.barrier(self.channel)
        return result

    def gather(self, value: T) -> list[T]:
        """Every process's value in the first process, and an empty list in the rest."""
        if self.size == 1:
            return [value]
        values: Any = [None] * self.size if self.is_first else None
        dist.gather_object(portable(value), values, 0, self.channel)
        return values or []

    def pool(self, value: T) -> list[T]:
        """Every process's value, in all of them."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, portable(value), self.channel)
        return values

    def any_wish(self, wish: T | None) -> T | None:
        """The first of the processes' wishes. It costs little when none has one."""
        return next((one for one in self.settle((), wish) if one is not None), None)

    def settle(self, tensors: Iterable[Tensor], wish: T | None = None) -> list[T | None]:
        """Overwrite the tensors with the first process's, and return the wishes if there are any.

        Every step ends with this, and a message costs more than its bytes, so CPU tensors go with the vote.
        """
        if self.size == 1:
            return [wish]
        # The widest types go first, so that each stays aligned among the bytes.
        dense = sorted(
            (one.detach() for one in tensors if one.layout == torch.strided), key=lambda one: -one.itemsize
        )
        if on_device := [one for one in dense if not one.is_cpu]:
            packed = pack(on_device)
            dist.broadcast(packed, 0)
            self.unpack(packed, on_device)
        on_host = [one for one in dense if one.is_cpu]
        packed = pack([*on_host, torch.tensor(wish is not None)])
        self.ask_first(packed)
        self.unpack(packed[:-1], on_host)
        return self.pool(wish) if packed[-1] else []

    def ask_first(self, packed: Tensor) -> None:
        """Send the last byte, a vote, and get the first's bytes with the outcome.

        That is two hops, where Gloo's all_reduce goes twice round a ring.
        """
        if not self.is_first:
            vote = packed[-1:].clone()
            wait_for([dist.irecv(packed, 0, self.channel), dist.isend(vote, 0, self.channel)])
            return
        votes = packed[-1:].repeat(self.size, 1)
        wait_for([dist.irecv(votes[rank], rank, self.channel) for rank in range(1, self.size)])
        packed[-1] = votes.max()
        wait_for([dist.isend(packed, rank, self.channel) for rank in range(1, self.size)])

    def unpack(self, packed: Tensor, tensors: list[Tensor]) -> None:
        if self.is_first:
            return
        start = 0
        for dtype, run in groupby(tensors, lambda one: one.dtype):
            alike = list(run)
            end = start + sum(one.nbytes for one in alike)
            values = _unflatten_dense_tensors(packed[start:end].view(dtype), alike)
            torch._foreach_copy_(alike, values)
            start = end


def wait_for(messages: list[Any]) -> None:
    for message in messages:
        message.wait()


def pack(tensors: list[Tensor]) -> Tensor:
    runs = groupby(tensors, lambda one: one.dtype)
    return torch.cat([_flatten_dense_tensors(list(run)).view(torch.uint8) for _, run in runs])


def portable(value: Any) -> Any:
    """A pickled tensor would come to life on the sender's device, which is another process's."""
    return map_tensors(value, lambda tensor: tensor if tensor.is_cpu else Travelling(tensor))  # type: ignore[arg-type,return-value]


@dataclass
class Travelling:
    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return arrive, (self.tensor.detach().cpu(), self.tensor.device.type)


def arrive(tensor: Tensor, kind: str) -> Tensor:
    return tensor.to(kind)
