"""Building a model that is larger than the memory, with its own unchanged code.

A model on torch's meta device would need code that initialises it afterwards, which few models have. Here
its constructor runs normally, so it draws the same weights as in a single process, but each large tensor
lives in a temporary file and is in memory only during an operation. Sharding then reads each rank's part.
"""

import logging
import mmap
import os
import resource
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import MethodWrapperType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from concern.nested import leaves

log = logging.getLogger("labrig")

LARGE_BYTES = 256 << 10
UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class Paging(TorchFunctionMode):
    """A context in which each large tensor that is made on the CPU is moved into a memory-mapped file.

    This lets a model that is larger than the memory be built before it is sharded. The file is temporary, and
    disappears when its tensor is freed.
    """

    def __init__(self) -> None:
        """Prepare to move large CPU tensors into memory-mapped files, and raise the limit on open files."""
        super().__init__()
        self.maps: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # The keys are addresses.
        self.has_room = True
        # transformers would load weights in other threads, which this mode does not reach.
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        with suppress(ValueError, OSError):  # Each map keeps its file open, so many files are needed.
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch operation, move its new large results to files, and free the pages that it touched."""
        inputs = list(large_tensors([*args, *(kwargs or {}).values()]))
        addresses = set(map(address, inputs))
        result = func(*args, **(kwargs or {}))
        if func is Tensor.to and isinstance(args[0], nn.Parameter) and inputs and not result.is_cpu:
            # Keep the parameter on the CPU and change just its dtype, as only shards will fit on the device.
            result = args[0].to(result.dtype)
        # Reading an attribute, such as `.grad`, makes no new tensor.
        reads_attribute = isinstance(func, MethodWrapperType)
        for tensor in large_tensors([result]):
            if not reads_attribute and self.can_move(tensor, addresses):
                self.move_to_file(tensor, has_values=func not in UNINITIALISED)
            addresses.add(address(tensor))
        for touched_address in addresses:
            if file_map := self.maps.get(touched_address):
                file_map.madvise(mmap.MADV_DONTNEED)  # The values stay in the file.
        return result

    def can_move(self, tensor: Tensor, input_addresses: set[int]) -> bool:
        """Return whether `tensor`, the result of an operation, can be moved to a memory-mapped file.

        It must have no autograd history and must not share storage with an input, and the disk must not be
        full. Its storage must also be resizable: otherwise the memory belongs to something else, such as a
        weights file or a NumPy array.
        """
        has_new_memory = address(tensor) not in input_addresses and tensor.untyped_storage().resizable()
        return self.has_room and has_new_memory and tensor.grad_fn is None

    def move_to_file(self, tensor: Tensor, has_values: bool) -> None:
        """Give `tensor` a storage in a temporary file. If the disk is full, warn and move no more tensors.

        Args:
            has_values: Whether the values must be copied. An uninitialised tensor has none.
        """
        storage = tensor.untyped_storage()
        try:
            file_map = map_temporary_file(storage.nbytes())
        except OSError as error:
            self.has_room = False
            log.warning(
                f"{tempfile.gettempdir()} cannot take the model while it is built ({error.strerror}), so the "
                "rest is built in memory; set TMPDIR to a folder with more room"
            )
            return
        file_storage = torch.frombuffer(file_map, dtype=torch.uint8).untyped_storage()
        if has_values:
            file_storage.copy_(storage)
        with torch.no_grad():
            tensor.set_(file_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        self.maps[file_storage.data_ptr()] = file_map


def map_temporary_file(size: int) -> mmap.mmap:
    """Return a memory map of a new, nameless file of `size` bytes."""
    with tempfile.TemporaryFile(prefix="labrig-") as file:
        if hasattr(os, "posix_fallocate"):  # A disk that fills later would kill the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def large_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    """Yield the large dense CPU tensors in `values` and its nested lists and tuples.

    Parameters count, but other subclasses of Tensor do not.
    """
    for _, value in leaves(values, is_leaf=lambda value: type(value) not in (list, tuple)):
        if type(value) in (Tensor, nn.Parameter) and is_large(value):
            yield value


def is_large(tensor: Tensor) -> bool:
    """Return whether `tensor` is a dense CPU tensor whose storage has at least LARGE_BYTES."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return tensor.is_cpu and is_dense and tensor.untyped_storage().nbytes() >= LARGE_BYTES


def address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()
