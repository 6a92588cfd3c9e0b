"""The checkpoint file: its name, and writing and reading it safely."""

import re
from pathlib import Path
from typing import Any

import torch

from concern.errors import InputError, RunError
from concern.files import atomically, display_path
from concern.state_dicts import HoldsObjects, InvalidCheckpoint, is_state_dict, load_tensors
from experiment.checkpoints.folders import move_checkpoint
from experiment.checkpoints.foreign import find_inner_weights, read_weights_among_objects
from experiment.migrations.checkpoints import upgrade_checkpoint
from experiment.migrations.recognizers import upgrade_exported_weights
from experiment.run.folder import INDEX, is_sharded_checkpoint

FORMAT = 1
SHARDED_FORMAT = 2
READ_ATTEMPTS = 5
PERIODIC = re.compile(r"model_epoch_\d+_minibatch_(\d+)")


def periodic_name(epoch: int, step: int) -> str:
    return f"model_epoch_{epoch}_minibatch_{step}"


def periodic_checkpoints(folder: Path) -> dict[Path, int]:
    """Return the periodic checkpoints in a folder, each with its step, the oldest first."""
    steps = {
        path: int(match[1]) for path in folder.glob("model_*") if (match := PERIODIC.fullmatch(path.name))
    }
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def saved_world_size(checkpoint: dict[str, Any]) -> int:
    """Return the world size of the run that saved the checkpoint.

    The key `other_processes` lists the states of ranks 1 and up, and is absent if there was one process.
    """
    return 1 + len(checkpoint.get("other_processes", ()))


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a checkpoint as one file. A kill at any moment leaves either the whole file or none."""
    try:
        with atomically(path, move_checkpoint) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        raise could_not_write(path, error) from None


def could_not_write(path: Path, error: BaseException) -> RunError:
    """Return a RunError that explains why a checkpoint could not be written to `path`."""
    # torch.save hides the OSError of a failed write behind a RuntimeError.
    cause = error if isinstance(error, OSError) else error.__context__
    reason = cause.strerror if isinstance(cause, OSError) else error
    return RunError(f"could not write {display_path(path)}: {reason}. The earlier checkpoints are intact.")


def read_checkpoint(path: Path, lazily: bool = False, checks: bool | None = None) -> dict[str, Any]:
    """Read a checkpoint file or a sharded checkpoint's folder, and return it as a dict in the current layout.

    A state dict or another program's checkpoint is accepted too. The result then has only the weights. If a
    running training replaces the checkpoint meanwhile, the new one is read.

    Args:
        lazily: Read each tensor from disk only when it is used. Sharded tensors are always read lazily, and
            are returned as `UnreadTensor`s.
        checks: Whether to verify the tensors' checksums. The default is to verify them unless `lazily`.
    """
    if checks is None:
        checks = not lazily
    for _ in range(READ_ATTEMPTS):
        # Reading opens the path several times, so its outcome counts only if the file stayed the same.
        identity = file_identity(path)
        try:
            checkpoint = read_unchanging_checkpoint(path, lazily, checks)
        except (InputError, RunError):
            if file_identity(path) == identity:
                raise
        except OSError as error:
            if file_identity(path) == identity:
                raise InputError(f"cannot read {display_path(path)}: {error.strerror}") from None
        else:
            if file_identity(path) == identity:
                return checkpoint
        if not path.exists():
            raise InputError(
                f"{display_path(path)} was removed while it was read, as when a run prunes its old "
                "checkpoints; name a newer one"
            )
    raise RunError(f"{display_path(path)} was replaced each time that it was read; try again")


def file_identity(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when the checkpoint is replaced, or None if it has no file to look at."""
    try:
        status = (path / INDEX if path.is_dir() else path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def read_unchanging_checkpoint(path: Path, lazily: bool, checks: bool) -> dict[str, Any]:
    """Do the work of `read_checkpoint`, assuming that nothing replaces the checkpoint meanwhile."""
    if is_sharded_checkpoint(path) and not (path / INDEX).exists():
        raise InvalidCheckpoint(f"{display_path(path)} is not whole: its file `{INDEX}` is missing")
    file = path / INDEX if (path / INDEX).is_file() else path
    try:
        content = load_tensors(file, lazily, checks)
    except HoldsObjects:
        if weights := read_weights_among_objects(path):
            return foreign_checkpoint(weights)
        raise
    if is_labrig_checkpoint(content):
        if content["format"] > SHARDED_FORMAT:
            raise InputError(
                f"{display_path(path)} has format {content['format']}, from a newer labrig; "
                "upgrade to open it"
            )
        upgrade_checkpoint(content, path)
        if "shards" in content:
            # torch.distributed.checkpoint is slow to import.
            from experiment.checkpoints.shard_reader import with_unread_tensors

            return with_unread_tensors(content, file.parent, checks)
        return content
    if is_state_dict(content):
        upgrade_exported_weights(content, file)
        return foreign_checkpoint(content)
    if weights := find_inner_weights(content, path):
        return foreign_checkpoint(weights)
    raise InvalidCheckpoint(
        f"{display_path(path)} is neither a labrig checkpoint nor a state dict, "
        "and has none under `state_dict` or `model`"
    )


def is_labrig_checkpoint(content: Any) -> bool:
    """Return whether a file's content is a labrig checkpoint.

    The key `labrig` is required, since other programs use the keys `format` and `model` too.
    """
    if not (isinstance(content, dict) and content.keys() >= {"labrig", "format", "model"}):
        return False
    return isinstance(content["format"], int)


def foreign_checkpoint(weights: dict[str, Any]) -> dict[str, Any]:
    """Wrap another program's state dict as a labrig checkpoint without training state, marked `foreign`."""
    return {"model": weights, "buffers": {}, "left_out": {}, "foreign": True}


def newest_first(folder: Path, skipped: list[str] | None = None) -> dict[Path, int]:
    """Return the step of each checkpoint in a folder, newest first. On a tie, `final` comes first.

    `final` and `best` are opened to learn their steps. If either cannot be read, it is left out, and a
    message that says so is appended to `skipped`.
    """
    steps = {}
    for path in (folder / "final", folder / "best"):
        try:
            if path.exists():
                steps[path] = read_checkpoint(path, lazily=True)["progress"]["step"]
        except InvalidCheckpoint as error:
            if skipped is not None:
                skipped.append(str(error))
        except KeyError:
            if skipped is not None:
                skipped.append(f"{display_path(path)} holds weights alone, and no state of a training")
    steps |= periodic_checkpoints(folder)
    return dict(sorted(steps.items(), key=lambda item: (-item[1], item[0].name != "final")))
