"""What the processes of a run tell each other. Every process must make the same calls in the same order."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
        if self.size == 1:
            return wish
        count = torch.tensor([wish is not None], dtype=torch.int32)
        dist.all_reduce(count, group=self.channel)
        return next(one for one in self.pool(wish) if one is not None) if count else None

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first process's, in one message for each type."""
        if self.size == 1:
            return
        kinds = defaultdict(list)
        for tensor in tensors:
            if tensor.layout == torch.strided:
                kinds[tensor.dtype, tensor.device].append(tensor.detach())
        for alike in kinds.values():
            flat = torch.cat([one.reshape(-1) for one in alike])
            dist.broadcast(flat.view(torch.uint8), 0, self.channel if flat.is_cpu else None)
            if not self.is_first:
                parts = flat.split([one.numel() for one in alike])
                shaped = [part.view_as(one) for part, one in zip(parts, alike, strict=True)]
                torch._foreach_copy_(alike, shaped)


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
