"""Copying a run's state to the CPU, so that training can go on while the copy is written."""

from typing import Any

import torch
from torch import Tensor

from concern.shards import local_shard
from concern.tensors import map_tensors

TensorForm = tuple[Any, ...]  # It holds a tensor's shape, strides, dtype and, if it is sharded, placements.


class Snapshots:
    """Takes copies of nested states on the CPU.

    Each snapshot reuses and overwrites the previous snapshot's tensors, since writing to newly allocated
    memory is slow.
    """

    def __init__(self) -> None:
        self.buffers: dict[TensorForm, list[Tensor]] = {}

    @property
    def size(self) -> int:
        """The number of bytes in the dense tensors of the last snapshot."""
        return sum(local_shard(buffer).nbytes for buffers in self.buffers.values() for buffer in buffers)

    def take(self, state: Any) -> Any:
        """Return a copy of `state` with all its tensors on the CPU. Tied weights stay one tensor."""
        free_buffers, self.buffers = self.buffers, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def copy_tensor(tensor: Tensor) -> Tensor:
            """Return a CPU copy of the tensor, in a buffer of the previous snapshot if one matches."""
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            form = (tensor.shape, tensor.stride(), tensor.dtype, getattr(tensor, "placements", None))
            identity = (local_shard(tensor).data_ptr(), tensor.device, *form)
            if identity not in copies:
                if free_buffers.get(form):
                    buffer = free_buffers[form].pop()
                else:
                    buffer = torch.empty_like(tensor, device="cpu")
                copies[identity] = buffer.copy_(tensor.detach())
                self.buffers.setdefault(form, []).append(buffer)
            return copies[identity]

        return map_tensors(state, copy_tensor)
