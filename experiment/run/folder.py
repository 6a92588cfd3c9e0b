"""A run's folder: finding it, locking it, and its run.json."""

import errno
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import make_folder, shown, write_text
from experiment.run.metrics import METRICS_FILE

log = logging.getLogger("labrig")

FORMAT = 1
NOT_HELD = -1
WORST = "worst"  # the folder of the worst samples' pictures
VERSION = re.compile(r"version_(\d+)", re.ASCII)


def versions(home: Path) -> dict[int, Path]:
    """The runs of one name, the oldest first."""
    found = {
        int(match[1]): path for path in home.glob("version_*") if (match := VERSION.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def read_info(folder: Path) -> dict[str, Any]:
    """What run.json holds."""
    try:
        return dict(json.loads((folder / "run.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def was_killed(folder: Path) -> bool:
    """Whether a run that says it is running has no process. Where that cannot be told, it is not."""
    if read_info(folder).get("pid") == os.getpid() or not hasattr(os, "lockf"):
        return False  # closing the file would free this process's own lock
    try:
        with (folder / ".lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError:
        return False
    return True


def model_folder(run: Path) -> Path:
    return run / read_info(run).get("model_dir", "model")


def run_of(checkpoint: Path) -> Path | None:
    return next(filter(is_run, checkpoint.parents), None)


class RunFolder:
    """A folder that this process alone may write to, until `release`. A copy sent to another only reads."""

    def __init__(self, path: Path, new_folders: Sequence[Path] = ()) -> None:
        self.path = path
        self.new_folders = new_folders  # that were made for this run, the innermost first
        try:
            self.lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write to {shown(path)}: {error.strerror}") from None
        try:
            lock(self.lock)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                self.release()
                owner = read_info(path).get("pid", "unknown")
                raise InputError(
                    f"{shown(path)} is in use by another process (pid {owner}); stop that first"
                ) from None
            log.warning(
                f"this file system has no locks, so nothing keeps a second process out of {shown(path)}"
            )
        self.info = read_info(path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": NOT_HELD}

    @property
    def is_held(self) -> bool:
        return self.lock != NOT_HELD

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
            write_text(self.path / "run.json", json.dumps(self.info, indent=2) + "\n")

    def metrics_size(self) -> int:
        """In bytes. A checkpoint keeps it, so that a resume can drop the rows that came later."""
        file = self.path / METRICS_FILE
        return file.stat().st_size if file.exists() else 0

    def sync_metrics(self) -> None:
        with (self.path / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())

    def release(self) -> None:
        os.close(self.lock)


def lock(descriptor: int) -> None:
    """The system frees these locks when a process dies. Forked workers would inherit flock's."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
