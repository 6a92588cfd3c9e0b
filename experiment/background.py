"""Writing checkpoints while training goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

SMALL = 1 << 20  # bytes, which are written sooner than they are handed over


class Snapshots:
    """Copies states to the CPU. It reuses its memory, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.spare: dict[tuple[Any, ...], list[Tensor]] = {}

    @property
    def size(self) -> int:
        """Of the last, in bytes."""
        return sum(one.nbytes for alike in self.spare.values() for one in alike)

    def take(self, state: Any) -> Any:
        spare, self.spare = self.spare, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def duplicate(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            form = (tensor.shape, tensor.stride(), tensor.dtype)
            identity = (tensor.data_ptr(), tensor.device, *form)  # tied weights stay one tensor in the file
            if identity not in copies:
                room = spare[form].pop() if spare.get(form) else torch.empty_like(tensor, device="cpu")
                copies[identity] = room.copy_(tensor.detach())
                self.spare.setdefault(form, []).append(room)
            return copies[identity]

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                duplicated = copy.copy(value)  # with any `_metadata`
                duplicated.update({key: visit(item) for key, item in value.items()})
                return duplicated
            if type(value) in (list, tuple, set):
                return type(value)(map(visit, value))
            return duplicate(value) if isinstance(value, Tensor) else value

        return visit(state)


class Background:
    """One write at a time, in order. Its failure is raised by the next call."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.snapshots = Snapshots()
        self.job: Future[None] | None = None
        self.seconds = 0.0  # that the last save took in all

    def save(self, state: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        self.wait()
        started, snapshot = perf_counter(), self.snapshots.take(state)

        def work() -> None:
            write(snapshot)
            self.seconds = perf_counter() - started

        if self.snapshots.size < SMALL:
            work()
        else:
            self.job = self.thread.submit(work)

    def check(self) -> None:
        if self.job and self.job.done():
            self.wait()

    def wait(self) -> None:
        job, self.job = self.job, None
        if job:
            job.result()

    def close(self) -> None:
        self.thread.shutdown()
