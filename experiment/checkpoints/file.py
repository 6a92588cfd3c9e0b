"""The checkpoint file: its name, and writing and reading it safely."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError, RunError
from concern.files import atomically, shown
from concern.shards import local
from concern.state_dicts import HoldsObjects, InvalidCheckpoint, is_state_dict, load_tensors
from experiment.checkpoints.folders import move_checkpoint
from experiment.checkpoints.foreign import inner_weights, weights_among_objects
from experiment.run.folder import INDEX, is_sharded_checkpoint

FORMAT = 1
SHARDED_FORMAT = 2
PERIODIC = re.compile(r"model_epoch_\d+_minibatch_(\d+)")


def periodic_name(epoch: int, step: int) -> str:
    return f"model_epoch_{epoch}_minibatch_{step}"


def periodic_checkpoints(folder: Path) -> dict[Path, int]:
    """Each with its step, the oldest first."""
    steps = {
        path: int(match[1]) for path in folder.glob("model_*") if (match := PERIODIC.fullmatch(path.name))
    }
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def processes_of(checkpoint: dict[str, Any]) -> int:
    return 1 + len(checkpoint.get("other_processes", ()))


class Snapshots:
    """Copies states to the CPU. Each copy reuses the last one's memory, as fresh pages are slow."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[Any, ...], list[Tensor]] = {}  # by shape, strides and dtype

    @property
    def size(self) -> int:
        """The bytes of the last snapshot."""
        return sum(local(buffer).nbytes for alike in self.buffers.values() for buffer in alike)

    def take(self, state: Any) -> Any:
        free, self.buffers = self.buffers, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def copy_tensor(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            form = (tensor.shape, tensor.stride(), tensor.dtype, getattr(tensor, "placements", None))
            identity = (local(tensor).data_ptr(), tensor.device, *form)  # tied weights stay one tensor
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
        with atomically(path, move_checkpoint) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        raise could_not_write(path, error) from None


def could_not_write(path: Path, error: BaseException) -> RunError:
    cause = error if isinstance(error, OSError) else error.__context__  # torch hides a failed write
    reason = cause.strerror if isinstance(cause, OSError) else error
    return RunError(f"could not write {shown(path)}: {reason}. The earlier checkpoints are intact.")


def read_checkpoint(path: Path, lazily: bool = False, checks: bool | None = None) -> dict[str, Any]:
    """A labrig checkpoint, or another program's weights as `{"model": …, "foreign": True}`.

    Args:
        lazily: Read a tensor only when it is used. Those of a sharded checkpoint are always `UnreadTensor`s.
        checks: Verify the tensors' checksums; by default unless `lazily`.
    """
    checks = not lazily if checks is None else checks
    if is_sharded_checkpoint(path) and not (path / INDEX).exists():
        raise InvalidCheckpoint(f"{shown(path)} is not whole: its file `{INDEX}` is missing")
    file = path / INDEX if (path / INDEX).is_file() else path
    try:
        state = load_tensors(file, lazily, checks)
    except HoldsObjects:
        if weights := weights_among_objects(path):
            return {"model": weights, "foreign": True}
        raise
    if isinstance(state, dict) and isinstance(state.get("format"), int) and "model" in state:
        if state["format"] > SHARDED_FORMAT:
            raise InputError(
                f"{shown(path)} has format {state['format']}, from a newer labrig; upgrade to open it"
            )
        if "shards" in state:
            from experiment.checkpoints.stored import with_unread_tensors

            return with_unread_tensors(state, file.parent, checks)
        return state
    if weights := state if is_state_dict(state) else inner_weights(state, path, torch.is_tensor):
        return {"model": weights, "foreign": True}
    raise InvalidCheckpoint(
        f"{shown(path)} is neither a labrig checkpoint nor a state dict, "
        "and has none under `state_dict` or `model`"
    )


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
