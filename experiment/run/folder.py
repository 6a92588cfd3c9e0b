"""A run's folder: finding it, locking it, and its run.json."""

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

from concern.errors import InputError, RunError
from concern.files import make_folder, shown, write_text
from experiment.run.differences import settings_of
from experiment.run.info import INFO_FILE, read_info
from experiment.run.lock import LOCK_FILE, TAKEN, lock
from experiment.run.metrics import METRICS_FILE

log = logging.getLogger("labrig")

FORMAT = 1
CHECKPOINT_NAMES = ("final", "best", "model_epoch_*")
INDEX = "checkpoint"  # the file in a sharded checkpoint's folder that has all but the shards
WORST = "worst"  # the folder of the worst samples' pictures
VERSION = re.compile(r"version_(\d+)", re.ASCII)


def versions(home: Path) -> dict[int, Path]:
    """The runs of one name, the oldest first."""
    found = {
        int(match[1]): path for path in home.glob("version_*") if (match := VERSION.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def newest_version(home: Path) -> Path | None:
    return next(reversed(versions(home).values()), None)


def is_run(folder: Path) -> bool:
    """One that has lost its run.json is known by its other files."""
    others = ("config.yaml", METRICS_FILE, "output.log")
    return (folder / INFO_FILE).is_file() or all((folder / name).is_file() for name in others)


def is_sharded_checkpoint(path: Path) -> bool:
    return os.path.isdir(path) and any(path.glob("shards_" + "[0-9a-f]" * 12))  # noqa: PTH112 - any length


def may_be_checkpoint(path: Path) -> bool:
    return path.is_file() or is_sharded_checkpoint(path)


def saved_config(run: Path) -> str:
    """The text of config.yaml, or none if that is missing or damaged."""
    try:
        content = (run / "config.yaml").read_bytes()
        text = content.decode(json.detect_encoding(content))
        return text if isinstance(yaml.safe_load(text), dict) else ""
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return ""


def saved_value(run: Path, key: str) -> str | None:
    """A value of config.yaml by its dotted path, which may lead through `^name`."""
    settings = settings_of(saved_config(run) or "{}")
    place, *rest = key.split(".")
    for part in rest:
        reference = settings.get(place, "")
        place = f"{reference[1:] if reference.startswith('^') else place}.{part}"
    return settings.get(place)


def model_folder(run: Path, expected: str = "model") -> Path:
    """The folder with the run's checkpoints. No one file is trusted for its name, as any may be damaged."""

    def holds_checkpoints(name: str | None) -> bool:
        if not name or Path(name).is_absolute() or ".." in Path(name).parts:
            return False
        return any(
            may_be_checkpoint(one) for pattern in CHECKPOINT_NAMES for one in (run / name).glob(pattern)
        )

    if holds_checkpoints(recorded := read_info(run).get("model_dir")):
        return run / str(recorded)
    names = [saved_value(run, "train.model_saver.dir_path"), expected, "model"]
    return run / (next(filter(holds_checkpoints, names), None) or expected)


def run_of(checkpoint: Path) -> Path | None:
    return next(filter(is_run, checkpoint.parents), None)


class RunFolder:
    """A folder that this process alone may write to, until `release`. A copy sent to another only reads."""

    def __init__(self, path: Path, new_folders: Sequence[Path] = ()) -> None:
        self.path = path
        self.new_folders = new_folders  # that were made for this run, the innermost first
        self.lock: BinaryIO | None
        try:
            self.lock = (path / LOCK_FILE).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write to {shown(path)}: {error.strerror}") from None
        try:
            lock(self.lock)
        except OSError as error:
            if error.errno in TAKEN:
                self.release()
                owner = read_info(path).get("pid", "unknown")
                raise InputError(
                    f"{shown(path)} is in use by another process (pid {owner}); stop that first"
                ) from None
            log.warning(
                f"this file system has no locks, so nothing keeps a second process out of {shown(path)}"
            )
        self.lock_identity = os.fstat(self.lock.fileno())
        self.info = read_info(path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

    @property
    def is_held(self) -> bool:
        """It is not once the folder was moved away and another run has taken its path."""
        if self.lock is None:
            return False
        try:
            return os.path.samestat(self.lock_identity, (self.path / LOCK_FILE).stat())
        except OSError:
            return True  # no other run is there

    @classmethod
    def create(cls, home: Path, version: int | None) -> "RunFolder":
        new_parents = [folder for folder in (home, *home.parents) if not os.path.lexists(folder)]
        make_folder(home, "--save-root")
        while True:
            number = max(versions(home), default=-1) + 1 if version is None else version
            path = home / f"version_{number}"
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                if version is None:
                    continue  # another run took that number just now
                raise InputError(
                    f"{shown(path)} exists; add --resume auto, or choose another version"
                ) from None
            except OSError as error:
                raise InputError(
                    f"cannot create {path}: {error.strerror}; choose another --save-root"
                ) from None
            return cls(path, [path, *new_parents])

    def discard_if_new(self) -> None:
        """Undo `create`, for a run that failed before it started."""
        if not (self.new_folders and self.is_held):
            return
        shutil.rmtree(self.path, ignore_errors=True)
        for parent in self.new_folders[1:]:
            with suppress(OSError):  # another run may be using it by now
                parent.rmdir()

    def update_info(self, **values: Any) -> None:
        self.info = {"format": FORMAT, **self.info, **values}
        if self.is_held:
            write_text(self.path / INFO_FILE, json.dumps(self.info, indent=2) + "\n")

    def metrics_size(self) -> int:
        """In bytes. A checkpoint keeps it, so that a resume can tell whether the file was changed."""
        file = self.path / METRICS_FILE
        return file.stat().st_size if file.exists() else 0

    def sync_metrics(self) -> None:
        """Called before each checkpoint is written."""
        if not self.is_held:
            raise RunError(
                f"{shown(self.path)} now belongs to another run, so nothing more is saved there; "
                "if this run's folder was moved, resume it by its new path"
            )
        with (self.path / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())

    def release(self) -> None:
        if self.lock:
            self.lock.close()
