"""Leaving frozen weights out of checkpoints, where building the model brings them back."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.files import display_path
from concern.shards import full_tensor, is_sharded
from experiment.model.weights import first_few

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16}  # Larger dtypes are viewed as int32.


def checksum(tensor: Tensor) -> list[int]:
    """Return the tensor's length in integers, and some sums of those integers.

    The sums are taken on the tensor's device, and are the same on every device.
    """
    integer_dtype = INTEGER_OF_SIZE.get(tensor.itemsize, torch.int32)
    integers = full_tensor(tensor).detach().contiguous().view(-1).view(integer_dtype)
    # Sums of parts make the order of the values count too.
    parts = (integers, integers[::3], integers[::7], integers[: len(integers) // 2])
    return [len(integers), *(int(part.sum(dtype=torch.int64)) for part in parts)]


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the model's plain parameters by their names in the state dict, where a tied one has several."""
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if is_plain_parameter(value)}


def is_plain_parameter(value: Any) -> bool:
    """Return whether this is a dense parameter, sharded or not, and no subclass such as a quantized one."""
    if is_sharded(value):
        return isinstance(value, nn.Parameter)
    return type(value) is nn.Parameter and not value.is_sparse


class FrozenWeights:
    """A record of a model's weights as they were built, to tell later which ones a checkpoint may leave out.

    Make it right after the model, before any other weights are loaded into the model. Without `leaves_out`
    it records nothing.
    """

    def __init__(self, model: nn.Module, leaves_out: bool) -> None:
        self.model = model
        parameters = plain_parameters(model) if leaves_out else {}
        self.built_checksums = {name: checksum(parameter) for name, parameter in parameters.items()}

    def checksums_of_unchanged(self) -> dict[str, list[int]]:
        """Return the checksums of the frozen parameters that are still as they were built."""
        if not self.built_checksums:
            return {}
        return {
            name: self.built_checksums[name]
            for name, parameter in plain_parameters(self.model).items()
            if not parameter.requires_grad and checksum(parameter) == self.built_checksums.get(name)
        }


def differing_weights(model: nn.Module, left_out: dict[str, list[int]]) -> list[str]:
    """Return the names of the weights that a checkpoint left out, and that this model lacks or has changed.

    `left_out` has the checksum that the checkpoint recorded for each name.
    """
    if not left_out:
        return []
    parameters = plain_parameters(model)
    return [
        name
        for name, saved_checksum in left_out.items()
        if name not in parameters or checksum(parameters[name]) != saved_checksum
    ]


def left_out_weights(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """Return the frozen weights that the checkpoint left out, taken from a model that was just built.

    Raise InputError if the model has other values for them than the run had.
    """
    left_out = checkpoint["left_out"]
    if not left_out:
        return {}
    if names := differing_weights(model, left_out):
        raise InputError(
            f"{display_path(path)} was saved with `trainable_only`, "
            f"and {len(names)} of the frozen weights that it "
            f"left out differ in the model as it is built now: {first_few(names)}. Build it from the same "
            "pretrained weights, revision, dtype and seed as the run did"
        )
    parameters = plain_parameters(model)
    return {name: parameters[name] for name in left_out}
