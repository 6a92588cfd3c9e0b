"""Putting a model's buffers back after an update that is skipped."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Place = tuple[nn.Module, str]  # It is a module, and the name of one of its buffers.


class SavedBuffers(NamedTuple):
    """A model's buffers as they were before an update's forward passes."""

    tensors: dict[Place, Tensor]
    # For each dtype and device, these are the buffers' shapes, and all their values in one flat tensor.
    groups: list[tuple[dict[Place, torch.Size], Tensor]]


class BufferBackup:
    """Saves the model's buffers before an update, and restores them if the update is skipped.

    A forward pass that produces NaN corrupts running statistics, queues and codebooks, even if the optimizer
    then takes no step.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @cached_property
    def owners(self) -> list[nn.Module]:
        """The modules that have buffers, or may add some in a forward pass, as torch's layers never do."""
        return [
            module
            for module in self.model.modules()
            if list(module.buffers(recurse=False)) or not type(module).__module__.startswith("torch.nn.")
        ]

    def current_buffers(self) -> dict[Place, Tensor]:
        """Return the buffers as they are now. A module may replace a buffer rather than write into it."""
        return {
            (module, name): tensor
            for module in self.owners
            for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False)
        }

    def save(self) -> SavedBuffers:
        """Return a copy of the buffers. Those of one dtype and device are copied in one operation."""
        tensors = self.current_buffers()
        groups: dict[tuple[Any, ...], dict[Place, torch.Size]] = {}
        for place, tensor in tensors.items():
            if is_writable(tensor):
                groups.setdefault((tensor.dtype, tensor.device), {})[place] = tensor.shape
        return SavedBuffers(tensors, [(shapes, flatten(tensors, shapes)) for shapes in groups.values()])

    def restore_if(self, condition: Tensor | bool, saved: SavedBuffers | None) -> None:
        """If `condition` is true, restore the buffers from `saved`, which `save` returned.

        The condition may be a boolean tensor. It is then applied on the device, which avoids a GPU sync,
        unless a buffer has been added, removed or reshaped.
        """
        if condition is False or saved is None:
            return
        current = self.current_buffers()
        for module, name in current.keys() - saved.tensors.keys():
            if condition and not is_sound_cache(module, name):
                setattr(module, name, None)
        with torch.no_grad():
            for shapes, values in saved.groups:
                sizes = [shape.numel() for shape in shapes.values()]
                is_in_place = all(
                    (tensor := saved.tensors[place]) is current.get(place)
                    and (tensor.shape, tensor.dtype) == (shape, values.dtype)
                    and tensor.is_contiguous()
                    for place, shape in shapes.items()
                )
                if is_in_place:
                    views = [current[place].view(-1) for place in shapes]
                    chosen = values if condition is True else values.where(condition, torch.cat(views))
                    torch.split_with_sizes_copy(chosen, sizes, out=views)
                    continue
                for (place, shape), value in zip(shapes.items(), values.split(sizes), strict=True):
                    restore_buffer_if(condition, place, saved.tensors[place], value.view(shape))


def is_writable(tensor: Tensor) -> bool:
    """Return whether a buffer is a plain dense tensor with its own memory for each of its values."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return False
    return not tensor.is_inference() and (tensor.is_contiguous() or 0 not in tensor.stride())


def is_sound_cache(module: nn.Module, name: str) -> bool:
    """Return whether a buffer is left out of the state dict and holds no NaN, like a table of positions.

    Such a buffer is kept if it is new or has grown, since its module may have noted its size in an attribute.
    """
    tensor = getattr(module, name)
    return name not in module.state_dict() and not (is_writable(tensor) and tensor.isnan().any())


def flatten(tensors: dict[Place, Tensor], shapes: dict[Place, torch.Size]) -> Tensor:
    """Return, as one flat tensor, the values of those buffers that `shapes` lists."""
    with torch.no_grad():
        return torch.cat(
            [
                tensors[place] if len(shape) == 1 else tensors[place].reshape(-1)
                for place, shape in shapes.items()
            ]
        )


def restore_buffer_if(condition: Tensor | bool, place: Place, original: Tensor, value: Tensor) -> None:
    """If `condition` is true, give the buffer at `place`, which was `original`, its saved `value`."""
    module, name = place
    current = getattr(module, name, None)
    if current is None or (current.shape, current.dtype) != (value.shape, value.dtype):
        if condition and (current is None or not is_sound_cache(module, name)):
            setattr(module, name, value.clone())
        return
    chosen = value.clone() if condition is True else value.where(torch.as_tensor(condition), current)
    if current is original:
        current.copy_(chosen)
    else:
        setattr(module, name, chosen)
