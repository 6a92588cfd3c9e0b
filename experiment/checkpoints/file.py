"""The checkpoint file: its name, the types that it may hold, and writing and reading it safely."""

import copy
import re
from collections import OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.errors import InputError, RunError
from concern.files import atomically, shown
from concern.state_dicts import InvalidCheckpoint, is_state_dict, load_tensors

FORMAT = 1
PERIODIC = re.compile(r"model_epoch_\d+_minibatch_(\d+)")
ARRAY = "numpy.ndarray"  # the only key of a dict that stands for an array
PLAIN = {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size}


def periodic_name(epoch: int, step: int) -> str:
    return f"model_epoch_{epoch}_minibatch_{step}"


def periodic_checkpoints(folder: Path) -> dict[Path, int]:
    """Each with its step, the oldest first."""
    steps = {
        path: int(match[1]) for path in folder.glob("model_*") if (match := PERIODIC.fullmatch(path.name))
    }
    return dict(sorted(steps.items(), key=lambda item: item[1]))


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
        stored = [storable(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, tuple):
            return tuple(stored)
        return set(stored) if isinstance(value, set) else stored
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


class Snapshots:
    """Copies states to the CPU. Each copy reuses the last one's memory, as fresh pages are slow."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[Any, ...], list[Tensor]] = {}  # by shape, strides and dtype

    @property
    def size(self) -> int:
        """The bytes of the last snapshot."""
        return sum(buffer.nbytes for alike in self.buffers.values() for buffer in alike)

    def take(self, state: Any) -> Any:
        free, self.buffers = self.buffers, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def copy_tensor(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            form = (tensor.shape, tensor.stride(), tensor.dtype)
            identity = (tensor.data_ptr(), tensor.device, *form)  # tied weights stay one tensor in the file
            if identity not in copies:
                buffer = free[form].pop() if free.get(form) else torch.empty_like(tensor, device="cpu")
                copies[identity] = buffer.copy_(tensor.detach())
                self.buffers.setdefault(form, []).append(buffer)
            return copies[identity]

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                copied = copy.copy(value)  # with any `_metadata`
                copied.update({key: visit(item) for key, item in value.items()})
                return copied
            if type(value) in (list, tuple, set):
                return type(value)(map(visit, value))
            return copy_tensor(value) if isinstance(value, Tensor) else value

        return visit(state)


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    """A kill at any moment leaves either the whole file or none."""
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


def newest_first(folder: Path, skipped: list[str] | None = None) -> dict[Path, int]:
    """The checkpoints in a folder, with their steps. `skipped` gets a line for each that is left out."""
    steps = {}
    for path in (folder / "final", folder / "best"):
        try:
            if path.exists():
                steps[path] = read_checkpoint(path, lazily=True)["progress"]["step"]
        except (InvalidCheckpoint, KeyError):
            if skipped is not None:
                skipped.append(f"{shown(path)} is truncated, damaged or not a checkpoint")
    steps |= periodic_checkpoints(folder)
    return dict(sorted(steps.items(), key=lambda item: (-item[1], item[0].name != "final")))
