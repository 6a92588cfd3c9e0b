"""Replacing a folder of outputs whole or not at all, without deleting a file that labrig did not write."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from concern.errors import InputError, WriteError
from concern.file_names import require_local
from concern.files import (
    PARTIAL_SUFFIX,
    claiming_temporary_file,
    copy_permissions,
    display_path,
    locking,
    make_folder,
    reporting_write_errors,
    sync_folder,
    write_text,
)

log = logging.getLogger("labrig")

FILE_LIST = ".labrig-files"  # `replacing_folder` lists the files that it wrote here, with their checksums.
FILE_MANAGERS_FILES = (".DS_Store", "Thumbs.db")  # A file manager leaves these in a folder that it shows.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # These are arguments of Linux's `renameat2`.


@contextmanager
def replacing_folder(
    path: Path, option: str = "--output", is_output: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Yield an empty hidden folder beside `path`, which replaces `path` if the block ends without an error.

    An InputError is raised, before the block and again after it, if that would delete a file that labrig did
    not write. To know those files, labrig lists its own in the new folder. If one of them was edited since,
    the old folder is kept under another name. A full disk raises WriteError.

    Args:
        option: The flag or key with which the user can choose another place.
        is_output: Says whether a file that is not listed may be deleted too, such as one of a folder that has
            no list.
    """
    require_replaceable(path, option, is_output)
    with staging_folder(path, option) as new:
        try:
            yield new
        except Exception as error:
            if cause := find_lack_of_room(error):
                raise WriteError(display_path(path), cause) from None
            raise
        require_replaceable(path, option, is_output)
        with reporting_write_errors(path):
            names = files_in(new)
            for name in names:
                with (new / name).open("r+b" if sys.platform == "win32" else "rb") as file:
                    os.fsync(file.fileno())
            checksums = {name: checksum_of(new / name) for name in names}
            write_text(new / FILE_LIST, json.dumps(checksums) + "\n")
        with locking(new.parent):
            if edited_name := find_edited_file(path, checksums):
                copy_permissions(path, new)
                move_aside(path, edited_name)
            swap_in_folder(new, path)
    sync_folder(new.parent)


def checksum_of(file: Path) -> str:
    """Return the SHA-256 of a file's content, or an empty text for a link that leads to no file."""
    if not file.is_file():
        return ""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def listed_files(folder: Path) -> dict[str, str | None]:
    """Return the checksum of each file that labrig wrote into a folder, or None where it recorded none."""
    try:
        listing = json.loads((folder / FILE_LIST).read_bytes())
        return listing if isinstance(listing, dict) else dict.fromkeys(listing)
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def find_edited_file(folder: Path, new_checksums: dict[str, str]) -> str | None:
    """Return the name of a file in `folder` whose content neither labrig wrote there nor the new output has.

    Return None if there is none, so that replacing the folder loses no work of the user's.
    """
    with reporting_write_errors(folder):
        old_checksums = listed_files(folder)
        for name in files_in(folder):
            if Path(name).name in (FILE_LIST, *FILE_MANAGERS_FILES):
                continue
            if checksum_of(folder / name) not in (old_checksums.get(name), new_checksums.get(name)):
                return name
    return None


def move_aside(path: Path, edited_name: str) -> None:
    """Rename the folder `path`, which has an edited file, to the first free `NAME.replaced-N`, and warn."""
    folder = path.resolve()
    candidates = (folder.with_name(f"{folder.name}.replaced-{number}") for number in count(1))
    destination = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    with reporting_write_errors(path):
        folder.rename(destination)
    log.warning(
        f"{display_path(path)} may have held work of yours, such as `{edited_name}`, so it is kept as "
        f"{display_path(destination)}; copy from it what you need, and then delete it"
    )


@contextmanager
def staging_folder(path: Path, option: str) -> Iterator[Path]:
    """Yield an empty hidden folder in which to build a replacement for `path`, and remove it afterwards.

    `swap_in_folder` moves it into place. Temporary folders that a killed command left next to `path` are
    removed first. `option` is the flag or key that an error message suggests changing.
    """
    folder = path.resolve()  # A link stays, and the folder that it leads to is replaced.
    make_folder(folder.parent, option)
    with claiming_temporary_file(folder) as claim:
        new = claim.with_suffix(f".new{PARTIAL_SUFFIX}")
        old = displaced_by(new)
        with reporting_write_errors(path):
            if old.exists() and not folder.exists():  # A command was killed in `swap_in_folder`.
                old.rename(folder)
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
        try:
            yield new
        finally:
            shutil.rmtree(new, ignore_errors=True)


def displaced_by(new: Path) -> Path:
    """Return the hidden path to which an old folder is moved while the staging folder `new` replaces it."""
    return new.with_suffix(f".old{PARTIAL_SUFFIX}")


def require_replaceable(path: Path, option: str, is_output: Callable[[Path], bool] | None = None) -> None:
    """Raise InputError unless `path` is missing, or is a folder that labrig may replace with a new output.

    The folder may contain only files that labrig listed as its own, or that `is_output` accepts. It must not
    be a mount point or contain the working directory. `option` is the flag or key that the message suggests
    changing.
    """
    require_local(path)
    shown = display_path(path)
    with reporting_write_errors(path):
        if not path.exists():
            return
        if not path.is_dir():
            raise InputError(f"{shown} is a file, and not a folder; choose another {option}")
        listed_names = {FILE_LIST, *listed_files(path)}
        for name in files_in(path):
            if name in listed_names or Path(name).name in FILE_MANAGERS_FILES:
                continue
            if not (is_output and is_output(path / name)):
                raise InputError(
                    f"{shown} already holds other files than labrig's, such as `{name}`, and would be "
                    f"replaced whole; move them away, or choose another {option}"
                )
        if os.path.ismount(path.resolve()) or Path.cwd().is_relative_to(path.resolve()):
            raise InputError(
                f"{shown} is a mount point or the working directory, so it cannot be replaced whole; "
                f"give {option} a folder inside it"
            )


def files_in(folder: Path) -> list[str]:
    """Return the sorted relative paths of the files and links in a folder, at any depth."""
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return sorted(entry.relative_to(folder).as_posix() for entry in entries)


def find_lack_of_room(error: BaseException | None) -> OSError | None:
    """Return the OSError of a full disk or quota that led to `error`, or None if there was none."""
    while error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return error
        # Libraries in Rust, such as safetensors and tokenizers, give the number only in their message.
        if (match := re.search(r"\(os error (\d+)\)", str(error))) and int(match[1]) in NO_ROOM:
            return OSError(int(match[1]), os.strerror(int(match[1])))
        error = error.__context__
    return None


def swap_in_folder(new: Path, path: Path) -> None:
    """Put the folder `new`, from `staging_folder`, in place of `path`, whose files are then lost.

    Where the system cannot exchange two folders in one step, the earlier folder first moves aside. The
    caller should be `locking` the parent of `path`, so that no other command swaps meanwhile.
    """
    folder, old = path.resolve(), displaced_by(new)
    with reporting_write_errors(path):
        copy_permissions(folder, new)
        if not folder.exists():
            new.rename(folder)
        elif not exchange(new, folder):
            folder.rename(old)
            try:
                new.rename(folder)
            finally:
                old.rename(new if folder.exists() else folder)


def exchange(first: Path, second: Path) -> bool:
    """Exchange the names of two folders in one step, and return whether the system could do so."""
    if sys.platform != "linux":
        return False
    import ctypes  # Few commands need this import.

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0
