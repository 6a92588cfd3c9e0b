"""Saving and restoring the buffers that `load_state_dict` alone would not restore."""

from typing import Any

import torch
from torch import Tensor, nn

from concern.tensors import is_identical


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's buffers by name. A shared buffer is listed under each of its names."""
    return dict(model.named_buffers(remove_duplicate=False))


def persistent_ids(model: nn.Module) -> set[int]:
    """Return the ids of the tensors that the model's state dict holds."""
    return set(map(id, model.state_dict(keep_vars=True).values()))


def have_same_metadata(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether both are tensors, and have the same shape, dtype and layout."""
    if first is None or second is None:
        return False
    return (first.shape, first.dtype, first.layout) == (second.shape, second.dtype, second.layout)


class ChangedBuffers:
    """Tracks the buffers that a checkpoint must hold in addition to the model's state dict.

    These are the non-persistent buffers whose values have changed since the model was built, and any buffer
    that was added, removed or reshaped. An unchanged buffer is not saved, so on a resume it gets its value
    from the current experiment file.
    """

    def __init__(self, model: nn.Module) -> None:
        """Record the model's buffers as they were built, to find out later which ones have changed."""
        self.model = model
        persistent = persistent_ids(model)
        self.as_built = {
            # A state dict has a persistent buffer's values, so only its shape, dtype and layout are kept.
            name: torch.empty_like(buffer, device="meta") if id(buffer) in persistent else buffer.clone()
            for name, buffer in named_buffers(model).items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return `{name: {"value": …, "persistent": …}}` for each buffer that changed since construction.

        The value is None for a buffer that has been removed.
        """
        buffers, persistent = named_buffers(self.model), persistent_ids(self.model)
        return {
            name: {"value": buffers.get(name), "persistent": self.is_persistent(name, buffers, persistent)}
            for name in self.as_built | buffers
            if not self.is_as_built(name, buffers.get(name))
        }

    def is_as_built(self, name: str, buffer: Tensor | None) -> bool:
        """Return whether a buffer is unchanged since the model was built, and so needs no separate saving.

        The shape, dtype and layout are compared. Values are compared only for a non-persistent buffer, whose
        recorded copy is not a meta tensor.
        """
        built_buffer = self.as_built.get(name)
        if built_buffer is None or not have_same_metadata(built_buffer, buffer):
            return False
        return built_buffer.is_meta or is_identical(built_buffer, buffer)

    def is_persistent(self, name: str, buffers: dict[str, Tensor], persistent: set[int]) -> bool:
        """Return whether the buffer `name` is in the state dict, or, if it has been removed, whether it was.

        `buffers` are the model's current buffers, and `persistent` has the ids of its state dict's tensors.
        """
        return id(buffers[name]) in persistent if name in buffers else self.as_built[name].is_meta

    def reset(self) -> None:
        """Reset each changed buffer to its initial state, so that an earlier checkpoint can be loaded."""
        changes = self.state_dict()
        for name, change in changes.items():
            built_buffer = self.as_built.get(name)
            if built_buffer is not None and built_buffer.is_meta:  # The state dict will bring its values.
                built_buffer = torch.zeros_like(built_buffer, device="cpu")
            change["value"] = built_buffer
        set_buffers(self.model, changes)


def set_buffers(model: nn.Module, changes: dict[str, Any]) -> None:
    """Restore into the model the buffers that `ChangedBuffers.state_dict` saved.

    A buffer is overwritten in place if its shape, dtype and layout match, and is otherwise registered anew.
    Buffers of modules that the model does not have are skipped.
    """
    modules, buffers = dict(model.named_modules(remove_duplicate=False)), named_buffers(model)
    for name, change in changes.items():
        owner, _, leaf = name.rpartition(".")
        value, current_buffer = change["value"], buffers.get(name)
        if owner not in modules:
            continue
        if (
            current_buffer is not None
            and current_buffer.layout == torch.strided
            and have_same_metadata(current_buffer, value)
        ):
            current_buffer.detach().copy_(value)  # This is in place, since other modules may share it.
            continue
        if value is not None:
            neighbour = next(model.parameters(), value) if current_buffer is None else current_buffer
            value = value.detach().to(neighbour.device, copy=True)
        modules[owner].register_buffer(leaf, value, change["persistent"])
