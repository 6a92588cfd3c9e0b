"""Writing files so that a kill or a power cut leaves either the old one or the new."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from concern.errors import InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomically(path: Path, move: Callable[[Path, Path], object] = Path.replace) -> Iterator[BinaryIO]:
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
    """Make a rename durable. Windows and some network file systems cannot, and need not."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def make_folder(folder: Path, option: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}; choose another place with {option}"
        ) from None
    return folder


def safe_name(text: object) -> str:
    """Users' text as one file name that stays inside its folder, on any system."""
    name = (
        re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", str(text))
        .encode(errors="replace")[:200]
        .decode(errors="ignore")
    )
    return re.sub(r"^\.", "_", name) or "_"


class UniqueNames:
    """Numbers a name that was already given out, so that no file overwrites another."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def __call__(self, stem: str, suffix: str) -> str:
        name = safe_name(stem) + suffix
        count = self.counts[name.casefold()] = self.counts.get(name.casefold(), 0) + 1
        return name if count == 1 else self(f"{safe_name(stem)[:150]}~{count}", suffix)


def shown(path: Path) -> str:
    """A path for messages: relative to the working directory if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
