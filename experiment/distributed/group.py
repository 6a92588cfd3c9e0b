"""Collective operations among a run's processes. Every process must make the same calls in the same order."""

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
from experiment.distributed.hangs import HangDetector, Heartbeat
from experiment.distributed.watchdog import Watchdog

T = TypeVar("T")

# A dead process is noticed at once, so this limit ends only a hang. It is long, because the other processes
# wait while the main process builds, scores or saves.
MESSAGE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    """The processes that run one experiment together. The default is a single process, which sends nothing.

    Args:
        channel: A Gloo process group for labrig's collectives, so that they never wait for queued GPU work.
        watchdog: Ends all processes when one of them fails.
        heartbeat: The time of this process's last progress, which is used to detect a hang.
        hang_detector: Ends a run that hangs.
    """

    rank: int = 0
    size: int = 1
    channel: Any = None
    watchdog: Watchdog | None = None
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    hang_detector: HangDetector | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a copy, without the objects that own threads."""
        return vars(self) | {"watchdog": None, "hang_detector": None}

    @property
    def is_main(self) -> bool:
        """Whether this is the process of rank 0, which writes the files."""
        return self.rank == 0

    @property
    def share(self) -> Share:
        """This process's rank and the world size, which decide the part of each batch that it loads."""
        return Share(self.rank, self.size)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Call `work` only in the main process, and broadcast its result. Every process must call this."""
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

        The main process can then download a file or fill a cache once, and the other processes reuse it.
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

    def all_gather_numbers(self, numbers: list[T], dtype: torch.dtype = torch.int64) -> list[list[T]]:
        """Return every process's `numbers`, in the order of the ranks, in all processes.

        This takes one collective, whereas `all_gather` takes two. The lists must all have the same length.
        """
        if self.size == 1:
            return [numbers]
        rows = [torch.empty(len(numbers), dtype=dtype) for _ in range(self.size)]
        dist.all_gather(rows, torch.tensor(numbers, dtype=dtype), self.channel)
        return [row.tolist() for row in rows]

    def first_not_none(self, value: T | None) -> T | None:
        """Return, on every rank, the first of the ranks' `value`s that is not None, or None if all are.

        The ranks use this to agree on a reason to stop that only some of them have, such as a signal.
        """
        if self.size == 1:
            return value
        values = self.broadcast_and_gather((), value)
        return values[0] if values else None

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors, in place, with the values that they have in the main process."""
        self.broadcast_and_gather(tensors, None)

    def broadcast_and_gather(self, tensors: Iterable[Tensor], value: T | None) -> list[T]:
        """Broadcast `tensors` in place from rank 0, and return the ranks' non-None `value`s in rank order.

        Every training step ends with this call: the tensors are the model's buffers, and `value` is a rank's
        request to stop, which is usually None. Latency dominates the cost of such small messages. So one
        message carries both the CPU tensors and a flag that says whether any rank has a value, and the values
        are gathered only if the flag is set.
        """
        if self.size == 1:
            return [] if value is None else [value]
        dense = [tensor.detach() for tensor in tensors if tensor.layout == torch.strided]
        # With the widest dtype first, each tensor starts at a multiple of its item size in the packed bytes.
        dense.sort(key=lambda tensor: -tensor.itemsize)
        if on_device := [tensor for tensor in dense if not tensor.is_cpu]:
            packed = pack(on_device)
            dist.broadcast(packed, 0)
            self.unpack(packed, on_device)
        on_host = [tensor for tensor in dense if tensor.is_cpu]
        packed = pack([*on_host, torch.tensor(value is not None)])
        self.exchange_with_main(packed)
        self.unpack(packed[:-1], on_host)
        if not packed[-1]:
            return []
        return [rank_value for rank_value in self.all_gather(value) if rank_value is not None]

    def exchange_with_main(self, packed: Tensor) -> None:
        """Broadcast the uint8 tensor `packed` from rank 0, except its last byte, an all-reduced flag.

        The flag ends up set on every rank if any rank had set it. Each rank sends its flag to rank 0 and
        receives the result, which takes two hops, whereas Gloo's all_reduce goes twice round a ring.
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
        """Copy the bytes that `pack` joined back into the tensors, except on rank 0, which sent them."""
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
    """Return one uint8 tensor that holds the bytes of all the tensors, end to end.

    Broadcasting that one tensor is faster than broadcasting each of the tensors.
    """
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
