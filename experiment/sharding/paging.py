"""Building a model that is larger than the memory, with its own unchanged code.

A model on torch's meta device would need code that initialises it afterwards, which few models have. Here
its constructor runs as ever, so it draws the same weights as in one process, but each large tensor lives in a
temporary file and is in memory only during an operation. Sharding then reads each process's part.
"""

import logging
import mmap
import os
import resource
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

log = logging.getLogger("labrig")

LARGE_BYTES = 256 << 10
UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class Paging(TorchFunctionMode):
    """Inside, each large tensor that is made on the CPU is moved to a file, which goes when it does."""

    def __init__(self) -> None:
        super().__init__()
        self.maps: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # by their addresses
        self.has_room = True
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # or transformers loads in other threads
        with suppress(ValueError, OSError):  # each map keeps its file open
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        inputs = list(large_tensors([*args, *(kwargs or {}).values()]))
        addresses = set(map(address, inputs))
        result = func(*args, **(kwargs or {}))
        if func is Tensor.to and isinstance(args[0], nn.Parameter) and inputs and not result.is_cpu:
            # The builder moves the model to its device, where only the shards will fit.
            result = args[0].to(result.dtype)
        for tensor in large_tensors([result]):
            if func.__name__ != "__get__" and self.is_new(tensor, addresses):
                self.move_to_file(tensor, has_values=func not in UNINITIALISED)
            addresses.add(address(tensor))
        for touched in filter(None, map(self.maps.get, addresses)):
            touched.madvise(mmap.MADV_DONTNEED)  # the values stay in the file
        return result

    def is_new(self, tensor: Tensor, inputs: set[int]) -> bool:
        """Memory that cannot be resized belongs to something else, such as a file of weights or an array."""
        is_own = address(tensor) not in inputs and tensor.untyped_storage().resizable()
        return self.has_room and is_own and tensor.grad_fn is None

    def move_to_file(self, tensor: Tensor, has_values: bool) -> None:
        storage = tensor.untyped_storage()
        try:
            mapped = mapped_file(storage.nbytes())
        except OSError as error:
            self.has_room = False
            log.warning(
                f"{tempfile.gettempdir()} cannot take the model while it is built ({error.strerror}), so the "
                "rest is built in memory; set TMPDIR to a folder with more room"
            )
            return
        in_file = torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
        if has_values:
            in_file.copy_(storage)
        with torch.no_grad():
            tensor.set_(in_file, tensor.storage_offset(), tensor.shape, tensor.stride())
        self.maps[in_file.data_ptr()] = mapped


def mapped_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="labrig-") as file:
        if hasattr(os, "posix_fallocate"):  # a disk that fills later would kill the process with SIGBUS
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def large_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (list, tuple):
            yield from large_tensors(value)
        elif type(value) in (Tensor, nn.Parameter) and is_large(value):
            yield value


def is_large(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return tensor.is_cpu and is_dense and tensor.untyped_storage().nbytes() >= LARGE_BYTES


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
