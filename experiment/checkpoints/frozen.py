"""Leaving frozen weights out of checkpoints, where building the model brings them back."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.files import shown
from concern.shards import is_sharded, whole
from experiment.model.weights import first_few

WORDS = {1: torch.int8, 2: torch.int16}


def checksum(tensor: Tensor) -> list[int]:
    """Its size and some sums of its bits. They are taken on its own device, and are the same on any."""
    words = whole(tensor).detach().contiguous().view(-1).view(WORDS.get(tensor.itemsize, torch.int32))
    parts = (words, words[::3], words[::7], words[: len(words) // 2])  # so that the order counts too
    return [len(words), *(int(part.sum(dtype=torch.int64)) for part in parts)]


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in the state dict, where a tied one has several."""
    state = model.state_dict(keep_vars=True)
    return {name: one for name, one in state.items() if is_plain_parameter(one)}


def is_plain_parameter(value: Any) -> bool:
    if is_sharded(value):
        return isinstance(value, nn.Parameter)
    return type(value) is nn.Parameter and not value.is_sparse


class FrozenWeights:
    """Made right after the model, before any other weights are loaded into it."""

    def __init__(self, model: nn.Module, leaves_out: bool) -> None:
        self.model = model
        self.as_built = (
            {name: checksum(one) for name, one in plain_parameters(model).items()} if leaves_out else {}
        )

    def unchanged(self) -> dict[str, list[int]]:
        """The checksums of the frozen parameters that are still as they were built."""
        parameters = plain_parameters(self.model) if self.as_built else {}
        return {
            name: self.as_built[name]
            for name, one in parameters.items()
            if not one.requires_grad and checksum(one) == self.as_built.get(name)
        }


def differing(model: nn.Module, left_out: dict[str, list[int]]) -> list[str]:
    """Of the weights that a checkpoint left out, those that are not the same in this model."""
    own = plain_parameters(model) if left_out else {}
    return [name for name, wanted in left_out.items() if name not in own or checksum(own[name]) != wanted]


def left_out_weights(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """Takes them from a model that was just built."""
    left_out = checkpoint.get("left_out", {})
    if names := differing(model, left_out):
        raise InputError(
            f"{shown(path)} was saved with `trainable_only`, and {len(names)} of the frozen weights that it "
            f"left out differ in the model as it is built now: {first_few(names)}. Build it from the same "
            "pretrained weights, revision, dtype and seed as the run did"
        )
    own = plain_parameters(model) if left_out else {}
    return {name: own[name] for name in left_out}
