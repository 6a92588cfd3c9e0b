"""Writing files and folders whole or not at all, and making names for files and for messages.

An output is written under a hidden temporary name, and then renamed. A full disk, a kill or a second command
therefore leaves either the old output or a whole new one.
"""

import errno
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from concern.errors import InputError, WriteError

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
FILE_LIST = ".labrig-files"  # In a folder that `replacing_folder` wrote, this file lists the other files.
FOLDER_LOCK = ".labrig-lock"
FILE_MANAGERS_FILES = (".DS_Store", "Thumbs.db")  # Looking at a folder makes these.
MAX_NAME_BYTES = 200
MAX_NUMBERED_STEM_CHARACTERS = 150  # A longer stem is cut to leave room for a number such as `~2`.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
URL_START = re.compile(
    r"(\w+::)*(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):/"
)  # One letter would be a Windows drive.
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # These are arguments of Linux's `renameat2`.


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a WriteError that names the output `path`."""
    try:
        yield
    except (BrokenPipeError, WriteError):
        raise
    except OSError as error:
        raise WriteError(display_path(path), error) from None


class OutputFile(io.FileIO):
    """An open file whose failed writes raise a WriteError that names the output `path`.

    Other OSErrors, which the user's code may raise while the file is open, thus keep their traceback.
    """

    def __init__(self, destination: Path, path: Path) -> None:
        """Open `destination`, usually a temporary file, for writing. Errors name the final `path` instead."""
        with reporting_write_errors(path):
            super().__init__(destination, "w")
        self.path = path

    def write(self, content: Any) -> int:
        """Write bytes to the file. On failure, raise a WriteError that names the final output path."""
        with reporting_write_errors(self.path):
            return super().write(content)


@contextmanager
def atomically(
    path: Path, move: Callable[[Path, Path], object] = Path.replace, *, sync: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file to write to, which replaces `path` only when the block ends without an error.

    A failed write raises WriteError. Of two commands that write the same path, the later to finish wins.

    Args:
        move: Is called with the temporary path and `path`, to put the finished file in place.
        sync: Wait until the file is on the disk, so that it also survives a power cut. That is too slow for
            a command that writes thousands of small files.
    """
    if is_device(path):
        with io.BufferedWriter(OutputFile(path, path)) as device:
            yield device
        return
    require_local(path)
    with claiming_temporary_file(path) as partial:
        file = io.BufferedWriter(OutputFile(partial, path))
        try:
            yield file
            with reporting_write_errors(path):
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                file.close()
                copy_permissions(path, partial)
                move(partial, path)
        finally:
            with suppress(OSError):
                file.close()
    if sync:
        sync_folder(path.parent)


def is_device(path: Path) -> bool:
    """Return whether a path is a device or a pipe, such as `/dev/stdout`, which cannot be replaced."""
    try:
        return path.parent.as_posix() in ("/dev", "/dev/fd") or path.is_fifo() or path.is_char_device()
    except OSError:
        return False


def write_bytes(path: Path, content: bytes, *, sync: bool = True) -> None:
    """Write a file atomically. With `sync`, also wait until it is on the disk."""
    with atomically(path, sync=sync) as file:
        file.write(content)


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    """Write a UTF-8 text file atomically. With `sync`, also wait until it is on the disk."""
    write_bytes(path, text.encode(errors="backslashreplace"), sync=sync)


def append_bytes(path: Path, content: bytes, old_ending: bytes = b"") -> None:
    """Append `content` to a file, overwriting its last bytes, `old_ending`. A failed write is undone.

    This is for a list that is too long to be rewritten for each entry. The caller must keep other writers
    out, and must expect that a kill can cut the last entry short.
    """
    if not path.exists():
        write_bytes(path, content, sync=False)
        return
    with reporting_write_errors(path), path.open("r+b", buffering=0) as file:
        start = file.seek(-len(old_ending), os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
        except BaseException:
            file.truncate(start + len(old_ending))
            file.seek(start)
            file.write(old_ending)
            raise


@contextmanager
def locking(folder: Path, before_waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on a folder during the block, if the system supports file locks.

    If another command has the lock, call `before_waiting`, and wait for it.
    """
    path = folder / FOLDER_LOCK
    while True:
        with reporting_write_errors(folder):
            file = path.open("ab", buffering=0)
        with file:
            if lock_if_possible(file, before_waiting) and not is_named(file, path):
                continue  # The command that had the lock has removed its file.
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


@contextmanager
def claiming_temporary_file(path: Path) -> Iterator[Path]:
    """Yield a new, empty, hidden file beside `path` that no other command uses, and remove it afterwards.

    The file is locked during the block. A file of that name without a lock was thus left by a command that
    was killed, and is removed. If another command has the name, a number is added.
    """
    stem = os.fsencode(path.name)[:MAX_NAME_BYTES].decode(errors="ignore")
    with reporting_write_errors(path):
        for number in count(1):
            suffix = PARTIAL_SUFFIX if number == 1 else f".{number}{PARTIAL_SUFFIX}"
            partial = path.with_name(f".{stem}{suffix}")
            remove_if_abandoned(partial)
            try:
                claim = partial.open("xb", buffering=0)
            except FileExistsError:
                continue
            lock_if_possible(claim, before_waiting=lambda: None)
            if is_named(claim, partial):  # Another command may have removed it before it was locked.
                break
            claim.close()
    if sys.platform == "win32":  # Windows cannot rename a file that is open.
        claim.close()
    with claim:
        try:
            yield partial
        finally:
            with suppress(OSError):
                if claim.closed or is_named(claim, partial):  # Another command may have reused the name.
                    partial.unlink()


def remove_if_abandoned(partial: Path) -> None:
    """Remove a temporary file if it is certain that no running command has its lock."""
    with suppress(OSError), partial.open("r+b", buffering=0) as file:
        if lock_if_possible(file) and is_named(file, partial):
            partial.unlink()


def lock_if_possible(file: io.FileIO, before_waiting: Callable[[], object] | None = None) -> bool:
    """Lock an open file until it is closed, and return whether that was done. Some systems have no locks.

    If another command has the lock, call `before_waiting` and wait, or give up if that is None.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if before_waiting is None:
            return False
        before_waiting()
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def is_named(file: io.FileIO, path: Path) -> bool:
    """Return whether `path` still leads to the open `file`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def copy_permissions(old: Path, new: Path) -> None:
    """Give a new output the permissions of the one that it replaces, if any, so a private one stays so."""
    with suppress(OSError):
        if old.is_dir() == new.is_dir():
            shutil.copymode(old, new)


@contextmanager
def replacing_folder(
    path: Path, option: str = "--output", is_output: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Yield an empty hidden folder beside `path`, which replaces `path` if the block ends without an error.

    An InputError is raised, before the block and again after it, if that would delete a file that labrig did
    not write. To know those files, labrig lists its own in the new folder. A full disk raises WriteError.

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
            write_text(new / FILE_LIST, json.dumps(names) + "\n")
        with locking(new.parent):
            swap_in_folder(new, path)
    sync_folder(new.parent)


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
        try:
            listed_names = {FILE_LIST, *json.loads((path / FILE_LIST).read_bytes())}
        except (FileNotFoundError, ValueError, TypeError):
            listed_names = {FILE_LIST}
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


def make_folder(folder: Path, option: str) -> Path:
    """Create `folder`, with any missing parents, and return it.

    If that fails, raise an InputError that suggests choosing another place with `option`, a flag or a key.
    """
    require_local(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}; choose another place with {option}"
        ) from None
    return folder


def url_scheme(text: str) -> str | None:
    """Return the scheme of a URL, such as `s3`, or None for other text.

    A single slash is enough, since pathlib turns `s3://bucket` into `s3:/bucket`.
    """
    match = URL_START.match(text)
    return match["scheme"] if match else None


def require_local(path: Path) -> None:
    """Raise InputError if an output's path was made from a URL, and would need a new folder such as `s3:`."""
    if ":" not in str(path):
        return
    for folder in (path, *path.parents):
        if (scheme := url_scheme(f"{folder.name}/")) and not os.path.lexists(folder):
            raise InputError(
                f"labrig does not write to a URL such as `{scheme}://…`; "
                "give a local path, and copy the output afterwards"
            )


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
        number = self.counts[name.casefold()] = self.counts.get(name.casefold(), 0) + 1
        if number == 1:
            return name
        return self(f"{safe_name(stem)[:MAX_NUMBERED_STEM_CHARACTERS]}~{number}", suffix)


def display_path(path: Path) -> str:
    """Return a path for a message: relative to the working directory if it is inside, else unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
