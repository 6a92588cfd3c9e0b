"""The checkpoint file: safe to open, never half written, and checked when read."""

import copy
from collections import OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from concern.errors import InputError, RunError
from concern.files import atomically, shown
from concern.state_dicts import InvalidCheckpoint, is_state_dict, load_tensors

FORMAT = 1
ARRAY = "numpy.ndarray"  # the only key of a dict that stands for an array
PLAIN = {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size}


def storable(value: Any, where: str) -> Any:
    """`value` in the types that torch.load(weights_only=True) accepts."""
    if type(value) in PLAIN or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic):
        return storable(value.item(), where)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if isinstance(value, Mapping):
        items = {storable(key, where): storable(item, f"{where}[{key!r}]") for key, item in value.items()}
        if not hasattr(value, "_metadata"):
            return items
        versioned: Any = OrderedDict(items)  # a module's state dict, with the versions of its layers
        versioned._metadata = value._metadata
        return versioned
    if isinstance(value, list | tuple | set | deque):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, set) else list
        return kind(storable(item, f"{where}[{index}]") for index, item in enumerate(value))
    if isinstance(value, PurePath):
        return str(value)
    raise InputError(
        f"{where} is of type {type(value).__name__}, which a checkpoint cannot hold; "
        "use tensors, arrays, numbers and text, in lists and dicts"
    )


def with_arrays(value: Any) -> Any:
    """A component's state with its NumPy arrays as it gave them."""
    if isinstance(value, dict):
        if value.keys() == {ARRAY}:
            return value[ARRAY].numpy()
        restored = copy.copy(value)  # with any `_metadata`
        restored.update({key: with_arrays(item) for key, item in value.items()})
        return restored
    return type(value)(map(with_arrays, value)) if type(value) in (list, tuple) else value


def processes_of(checkpoint: dict[str, Any]) -> int:
    return 1 + len(checkpoint.get("other_processes", ()))


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    try:
        with atomically(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides a failed write
        reason = cause.strerror if isinstance(cause, OSError) else error
        raise RunError(
            f"could not write {shown(path)}: {reason}. The earlier checkpoints are intact."
        ) from None


def read_checkpoint(path: Path, lazily: bool = False) -> dict[str, Any]:
    """A labrig checkpoint, or a bare state dict as `{"model": …}`. `lazily` leaves the tensors unread."""
    state = load_tensors(path, lazily)
    if isinstance(state, dict) and isinstance(state.get("format"), int) and "model" in state:
        if state["format"] > FORMAT:
            raise InputError(
                f"{shown(path)} has format {state['format']}, from a newer labrig; upgrade to open it"
            )
        return state
    if is_state_dict(state):
        return {"model": state}
    raise InvalidCheckpoint(f"{shown(path)} is neither a labrig checkpoint nor a state dict")
