"""A run's folder: finding it, claiming it, and its run.json."""

import errno
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import PARTIAL_SUFFIX, make_folder, shown, write_text

log = logging.getLogger("labrig")

FORMAT = 1
NOT_HELD = -1
ROW_KEYS = {"step", "epoch", "split", "checkpoint"}  # labrig's own, in a row of metrics.jsonl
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


def read_facts(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "run.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def was_killed(folder: Path) -> bool:
    """Whether a run that says it is running has no process. Where that cannot be told, it is not."""
    if read_facts(folder).get("pid") == os.getpid() or not hasattr(os, "lockf"):
        return False  # closing the file would free this process's own lock
    try:
        with (folder / ".lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError:
        return False
    return True


def read_rows(folder: Path) -> list[dict[str, Any]]:
    file = folder / "metrics.jsonl"
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        if not (line.endswith(b"\n") and line.strip()):  # the last may be still being written
            continue
        try:
            rows.append(row := json.loads(line))
            row["step"], row["split"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{shown(file)}:{number} is not a row of metrics; remove that line") from None
    return rows


class RunFolder:
    """A folder that this process alone may write to, until `release`. A copy sent to another only reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write to {shown(path)}: {error.strerror}") from None
        try:
            lock(self.lock)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                self.release()
                owner = read_facts(path).get("pid", "unknown")
                raise InputError(
                    f"{shown(path)} is in use by another process (pid {owner}); stop that first"
                ) from None
            log.warning(
                f"this file system has no locks, so nothing keeps a second process out of {shown(path)}"
            )
        self.facts = read_facts(path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": NOT_HELD}

    @property
    def is_held(self) -> bool:
        return self.lock != NOT_HELD

    @classmethod
    def create(cls, home: Path, version: int | None) -> "RunFolder":
        make_folder(home, "--save-root")
        while True:
            path = home / f"version_{max(versions(home), default=-1) + 1 if version is None else version}"
            try:
                path.mkdir()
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
            return cls(path)

    def clear_partials(self, folder: Path) -> None:
        """Remove what a killed save left."""
        for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()

    def note(self, **facts: Any) -> None:
        self.facts = {"format": FORMAT, **self.facts, **facts}
        if self.is_held:
            write_text(self.path / "run.json", json.dumps(self.facts, indent=2) + "\n")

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
