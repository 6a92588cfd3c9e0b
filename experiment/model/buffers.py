"""The buffers that a state dict does not bring back."""

from typing import Any

import torch
from torch import Tensor, nn

from concern.tensors import identical


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_buffers(remove_duplicate=False))


def persistent_ids(model: nn.Module) -> set[int]:
    return set(map(id, model.state_dict(keep_vars=True).values()))


def same_form(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return False
    return (one.shape, one.dtype, one.layout) == (other.shape, other.dtype, other.layout)


class ChangedBuffers:
    """Those that are not persistent and have changed, and those that have another shape or are new.

    One that is still as it was built is not saved, so a changed experiment file still decides its value.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        persistent = persistent_ids(model)
        self.as_built = {
            # A state dict has a persistent buffer's values, so only its form is kept.
            name: torch.empty_like(buffer, device="meta") if id(buffer) in persistent else buffer.clone()
            for name, buffer in named_buffers(model).items()
        }

    def state_dict(self) -> dict[str, Any]:
        buffers, persistent = named_buffers(self.model), persistent_ids(self.model)
        return {
            name: {"value": buffers.get(name), "persistent": self.is_persistent(name, buffers, persistent)}
            for name in self.as_built | buffers
            if not self.is_as_built(name, buffers.get(name))
        }

    def is_as_built(self, name: str, buffer: Tensor | None) -> bool:
        built = self.as_built.get(name)
        if built is None or not same_form(built, buffer):
            return False
        return built.is_meta or identical(built, buffer)

    def is_persistent(self, name: str, buffers: dict[str, Tensor], persistent: set[int]) -> bool:
        return id(buffers[name]) in persistent if name in buffers else self.as_built[name].is_meta

    def reset(self) -> None:
        """Undo the changes, so that the weights of an earlier step can be loaded."""
        changes = self.state_dict()
        for name, change in changes.items():
            built = self.as_built.get(name)
            is_form = built is not None and built.is_meta
            change["value"] = (
                torch.zeros_like(built, device="cpu") if built is not None and is_form else built
            )
        set_buffers(self.model, changes)


def set_buffers(model: nn.Module, changes: dict[str, Any]) -> None:
    """Apply what `ChangedBuffers.state_dict` gave. One of a module that the model lacks is left out."""
    modules, buffers = dict(model.named_modules(remove_duplicate=False)), named_buffers(model)
    for name, change in changes.items():
        owner, _, leaf = name.rpartition(".")
        value, present = change["value"], buffers.get(name)
        if owner not in modules:
            continue
        if present is not None and present.layout == torch.strided and same_form(present, value):
            present.detach().copy_(value)  # in place, since other modules may share it
            continue
        if value is not None:
            neighbour = next(model.parameters(), value) if present is None else present
            value = value.detach().to(neighbour.device, copy=True)
        modules[owner].register_buffer(leaf, value, change["persistent"])
