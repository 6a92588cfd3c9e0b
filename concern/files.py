"""Writing files safely, and making names for files and for messages."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from concern.errors import InputError

PARTIAL_SUFFIX = ".partial"
MAX_NAME_BYTES = 200
MAX_NUMBERED_STEM_CHARACTERS = 150  # A longer stem is cut to leave room for a number such as `~2`.


@contextmanager
def atomically(path: Path, move: Callable[[Path, Path], object] = Path.replace) -> Iterator[BinaryIO]:
    """Yield a file to write to, which replaces `path` only when the block ends without an error.

    A kill or a power cut thus leaves either the old file or the new one. `move` is called with the temporary
    path and `path` to put the finished file in place.
    """
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to the disk, so that a rename in it survives a power cut.

    Errors are ignored, since Windows and some network file systems cannot do this, and need not.
    """
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write text to a file as UTF-8, atomically: a crash leaves either the old file or the new one."""
    with atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def make_folder(folder: Path, option: str) -> Path:
    """Create `folder`, with any missing parents, and return it.

    If that fails, raise an InputError that suggests choosing another place with `option`, a flag or a key.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}; choose another place with {option}"
        ) from None
    return folder


def safe_name(text: object) -> str:
    """Return a user's string as a single file name that stays inside its folder.

    Characters that Linux or Windows forbids, and a leading dot, become `_`. A long name is cut. Names that
    Windows reserves, such as `CON`, are not changed.
    """
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", str(text))
    name = name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    return re.sub(r"^\.", "_", name) or "_"


class UniqueNames:
    """A source of file names that never gives the same name twice, so that no file overwrites another."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def __call__(self, stem: str, suffix: str) -> str:
        """Return a safe file name. A repeat gets a number, as in `page~2.txt`; letter case is ignored."""
        name = safe_name(stem) + suffix
        count = self.counts[name.casefold()] = self.counts.get(name.casefold(), 0) + 1
        if count == 1:
            return name
        return self(f"{safe_name(stem)[:MAX_NUMBERED_STEM_CHARACTERS]}~{count}", suffix)


def display_path(path: Path) -> str:
    """Return a path for a message: relative to the working directory if it is inside, else unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
