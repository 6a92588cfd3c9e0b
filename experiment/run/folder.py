"""A run's folder: finding it, locking it, and writing its run.json."""

import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from concern.config.secret_values import hide_stored_secrets
from concern.errors import InputError, RunError
from concern.files import display_path, make_folder, write_text
from experiment.migrations.runs import RUN_INFO_FORMAT
from experiment.run.differences import settings_of
from experiment.run.info import INFO_FILE, read_info, without_secrets
from experiment.run.lock import LOCK_FILE, TAKEN, lock
from experiment.run.metrics import METRICS_FILE

log = logging.getLogger("labrig")

CHECKPOINT_NAMES = ("final", "best", "model_epoch_*")
INDEX = "checkpoint"  # This file, in the folder of a sharded checkpoint, holds all but the shards.
EVALS_FOLDER = "evals"  # This folder holds the record of each `labrig eval`.
WORST = "worst"  # This folder holds the pictures of the samples with the largest errors.
VERSION = re.compile(r"version_(\d+)", re.ASCII)


def versions(home: Path) -> dict[int, Path]:
    """Return the run folders `version_N` in `home`, an experiment's folder, by number, the oldest first."""
    runs = {int(match[1]): path for path in home.glob("version_*") if (match := VERSION.fullmatch(path.name))}
    return dict(sorted(runs.items()))


def newest_version(home: Path) -> Path | None:
    """Return the folder `version_N` with the highest number in `home`, or None if there is none."""
    return next(reversed(versions(home).values()), None)


def is_run(folder: Path) -> bool:
    """Return whether this is a run folder. If run.json is missing, the run's other files identify it."""
    other_files = ("config.yaml", METRICS_FILE, "output.log")
    return (folder / INFO_FILE).is_file() or all((folder / name).is_file() for name in other_files)


def is_sharded_checkpoint(path: Path) -> bool:
    """Return whether this is a folder that holds a folder of shards, as a sharded checkpoint does."""
    # Path.is_dir would raise an error for text that is too long to be a file's name.
    return os.path.isdir(path) and any(path.glob("shards_" + "[0-9a-f]" * 12))  # noqa: PTH112


def may_be_checkpoint(path: Path) -> bool:
    """Return whether this is a file or a sharded checkpoint's folder. Neither is opened."""
    return path.is_file() or is_sharded_checkpoint(path)


def saved_config(run: Path) -> str:
    """Return the text of a run's config.yaml without secrets, or "" if that is missing or damaged."""
    try:
        text = (run / "config.yaml").read_bytes().decode("utf-8-sig")
        if not isinstance(experiment := yaml.safe_load(text), dict):
            return ""
        hidden = hide_stored_secrets(experiment)
        return text if hidden == experiment else yaml.safe_dump(hidden, sort_keys=False)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return ""


def saved_value(run: Path, dotted_path: str) -> str | None:
    """Return the value at `dotted_path` in a run's config.yaml as a string, or None if it is not set.

    If a section on the path is a reference such as `^name`, the lookup continues in the definition `name`.
    """
    settings = settings_of(saved_config(run) or "{}")
    path, *keys = dotted_path.split(".")
    for key in keys:
        value = settings.get(path, "")
        if value.startswith("^"):
            path = value[1:]
        path = f"{path}.{key}"
    return settings.get(path)


def model_folder(run: Path, expected: str = "model") -> Path:
    """Return the folder that holds a run's checkpoints, or the `expected` one if none does.

    Since any file may be damaged, no single file is trusted for the folder's name. The names that run.json
    and config.yaml give are tried first, then `expected`, and then the default.
    """
    if has_checkpoints(run, recorded_name := read_info(run).get("model_dir")):
        return run / str(recorded_name)
    for name in (saved_value(run, "train.model_saver.dir_path"), expected, "model"):
        if has_checkpoints(run, name):
            return run / str(name)
    return run / expected


def has_checkpoints(run: Path, folder_name: str | None) -> bool:
    """Return whether `folder_name` names a folder inside the run that holds checkpoints."""
    if not folder_name or Path(folder_name).is_absolute() or ".." in Path(folder_name).parts:
        return False
    folder = run / folder_name
    return any(may_be_checkpoint(path) for pattern in CHECKPOINT_NAMES for path in folder.glob(pattern))


def run_of(checkpoint: Path) -> Path | None:
    """Return the run folder that a checkpoint lies in, or None if it lies in none."""
    for folder in checkpoint.parents:
        if is_run(folder):
            return folder
    return None


class RunFolder:
    """A run folder that this process has locked, so that no other may write to it until `release`.

    A copy of this object that is sent to another process has no lock, and so only reads.

    Args:
        new_folders: The folders that were made for this run, the innermost first.
    """

    def __init__(self, path: Path, new_folders: Sequence[Path] = ()) -> None:
        """Lock the run folder at `path`, and read its run.json. Raise InputError if either fails.

        `new_folders` are the folders that were just made for this run, the innermost first.
        """
        self.path = path
        self.new_folders = new_folders
        self.lock: BinaryIO | None
        try:
            self.lock = (path / LOCK_FILE).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write to {display_path(path)}: {error.strerror}") from None
        try:
            self.take_lock(self.lock)
            self.info = read_info(path, refuse_newer=True)
        except InputError:
            self.release()
            raise
        self.lock_identity = os.fstat(self.lock.fileno())

    def take_lock(self, lock_file: BinaryIO) -> None:
        """Lock the run folder, or raise InputError if another process has locked it.

        If the file system does not support locks, only log a warning.
        """
        try:
            lock(lock_file)
        except OSError as error:
            if error.errno in TAKEN:
                owner = read_info(self.path).get("pid", "unknown")
                raise InputError(
                    f"{display_path(self.path)} is in use by another process (pid {owner}); stop that first"
                ) from None
            log.warning(
                "this file system has no locks, "
                f"so nothing keeps a second process out of {display_path(self.path)}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

    @property
    def is_held(self) -> bool:
        """Whether this process holds the folder's lock, and so may write to the folder.

        This is also false if the folder was moved and another run has since been created at its path.
        """
        if self.lock is None:
            return False
        try:
            return os.path.samestat(self.lock_identity, (self.path / LOCK_FILE).stat())
        except OSError:
            return True  # There is no lock file at the path, so no other run is using it.

    @classmethod
    def create(cls, home: Path, version: int | None) -> "RunFolder":
        """Make and lock the folder `version_N` in `home`. Without a `version`, take the next free number."""
        new_parents = [folder for folder in (home, *home.parents) if not os.path.lexists(folder)]
        make_folder(home, "--save-root")
        while True:
            number = max(versions(home), default=-1) + 1 if version is None else version
            path = home / f"version_{number}"
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                if version is None:
                    continue  # Another run has just taken that number.
                raise InputError(
                    f"{display_path(path)} exists; add --resume auto, or choose another version"
                ) from None
            except OSError as error:
                raise InputError(
                    f"cannot create {path}: {error.strerror}; choose another --save-root"
                ) from None
            return cls(path, [path, *new_parents])

    def discard_if_new(self) -> None:
        """Remove the folders that `create` made, for a run that failed before it started."""
        if not (self.new_folders and self.is_held):
            return
        shutil.rmtree(self.path, ignore_errors=True)
        for parent in self.new_folders[1:]:
            with suppress(OSError):  # Another run may be using the folder by now.
                parent.rmdir()

    def update_info(self, **values: Any) -> None:
        """Set these keys of `info`, and write it to run.json if this process holds the lock."""
        self.info = {"format": RUN_INFO_FORMAT, **self.info, **without_secrets(values)}
        if self.is_held:
            write_text(self.path / INFO_FILE, json.dumps(self.info, indent=2) + "\n")

    def metrics_size(self) -> int:
        """Return the size of metrics.jsonl in bytes. Checkpoints store it, so a resume detects an edit."""
        file = self.path / METRICS_FILE
        return file.stat().st_size if file.exists() else 0

    def sync_metrics(self) -> None:
        """Flush metrics.jsonl to the disk, as is done before each checkpoint is written.

        Raise RunError if the folder now belongs to another run, so that no checkpoint is written there.
        """
        if not self.is_held:
            raise RunError(
                f"{display_path(self.path)} now belongs to another run, so nothing more is saved there; "
                "if this run's folder was moved, resume it by its new path"
            )
        with (self.path / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())

    def release(self) -> None:
        """Give up the lock, so that another process may write to the folder."""
        if self.lock:
            self.lock.close()
