"""Leaving frozen weights out of checkpoints (`trainable_only`), if rebuilding the model restores them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.files import display_path
from concern.shards import full_tensor, is_sharded
from experiment.model.weights import first_few

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16}  # Larger dtypes are viewed as int32.
SUMMED_AT_ONCE = 1 << 22


def checksum(tensor: Tensor) -> list[int]:
    """Return a few integers that identify a tensor's values, to detect whether a frozen weight has changed.

    The tensor's bits are viewed as integers. The result is their count, their sum, and the sums of three
    subsets. Integer sums are exact, so they are computed on the tensor's device and are the same on every
    device.
    """
    integer_dtype = INTEGER_OF_SIZE.get(tensor.itemsize, torch.int32)
    integers = full_tensor(tensor).detach().contiguous().view(-1).view(integer_dtype)
    # The sums of subsets also detect values that have changed places.
    parts = (integers, integers[::3], integers[::7], integers[: len(integers) // 2])
    # A sum first copies its values as int64, so a large tensor is summed in pieces.
    sums = (sum(piece.sum(dtype=torch.int64) for piece in part.split(SUMMED_AT_ONCE)) for part in parts)
    return [len(integers), *map(int, sums)]


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that a checkpoint may leave out, by their keys in the state dict.

    Those are the dense, unquantized parameters. A tied parameter appears under each of its keys.
    """
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if is_plain_parameter(value)}


def is_plain_parameter(value: Any) -> bool:
    """Return whether `value` is a dense `nn.Parameter`, sharded or not.

    An instance of a subclass, such as a quantized parameter, does not count.
    """
    if is_sharded(value):
        return isinstance(value, nn.Parameter)
    return type(value) is nn.Parameter and not value.is_sparse


class FrozenWeights:
    """The checksums of a newly built model's weights, which later show the ones a checkpoint may leave out.

    Create it right after the model is built, before any other weights are loaded into the model.

    Args:
        leaves_out: The setting `trainable_only`. If it is false, nothing is recorded and nothing is left out.
    """

    def __init__(self, model: nn.Module, leaves_out: bool) -> None:
        """Record the checksums of a newly built model's weights, if checkpoints may leave out frozen ones.

        `leaves_out` is the setting `trainable_only`.
        """
        self.model = model
        parameters = plain_parameters(model) if leaves_out else {}
        self.built_checksums = {name: checksum(parameter) for name, parameter in parameters.items()}

    def checksums_of_unchanged(self) -> dict[str, list[int]]:
        """Return the checksums of the frozen parameters that are still as they were built.

        A checkpoint stores these checksums under `left_out`, instead of the parameters' values.
        """
        if not self.built_checksums:
            return {}
        return {
            name: self.built_checksums[name]
            for name, parameter in plain_parameters(self.model).items()
            if not parameter.requires_grad and checksum(parameter) == self.built_checksums.get(name)
        }


def differing_weights(model: nn.Module, left_out: dict[str, list[int]]) -> list[str]:
    """Return the names of the frozen weights that a checkpoint left out, and that `model` cannot supply.

    Such a weight is missing from the model, or has different values there. `left_out` maps each name to the
    checksum that the checkpoint recorded.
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

    Raise InputError if their values in this model differ from their values during training.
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
