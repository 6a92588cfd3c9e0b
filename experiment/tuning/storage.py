"""Opening Optuna's storage: a journal file in the search's folder, or a database."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from concern.errors import InputError, RunError, WriteError
from concern.files import display_path, make_folder
from concern.folders import NO_ROOM
from concern.stdio import print_message
from concern.stores import sqlite_folder, taking_turns

JOURNAL = "optuna.log"
STALE_SECONDS = 10  # A lock on the journal that is older than this was left by a killed process.


def open_storage(folder: Path, url: str | None) -> BaseStorage:
    """Return the storage for a study: the database at `url`, or else a journal in the search's folder."""
    if url:
        with taking_turns(sqlite_folder(url)):
            return open_database(url)
    return open_journal(make_folder(folder, "--save-root") / JOURNAL)


def open_journal(file: Path) -> BaseStorage:
    """Open or create Optuna's journal in this file, or raise an InputError if the file is damaged."""
    lock = JournalFileOpenLock(str(file), grace_period=STALE_SECONDS)
    try:
        lock.acquire()
        try:
            repair_last_line(file)
        finally:
            lock.release()
        return JournalStorage(JournalFileBackend(str(file), lock))
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        cause = repr(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"the line {error.doc[:60]!r} is not one JSON object"
        raise InputError(
            f"{display_path(file)} is damaged: {cause}. Repair or restore it, "
            "or give a --tag to start another search"
        ) from None


def repair_last_line(file: Path) -> None:
    """Make Optuna's journal file end with a complete line and one line break, ready for appending.

    A last line that was truncated, as by a full disk, is dropped. A line break that an editor removed is put
    back. Raise a JSONDecodeError if the last line is damaged in another way.
    """
    with file.open("a+b") as journal:
        journal.seek(0)
        content = journal.read()
        stripped = content.rstrip()
        last_line_start = stripped.rfind(b"\n") + 1
        if not stripped:
            return
        try:
            json.loads(stripped[last_line_start:])
        except json.JSONDecodeError as error:
            if content.endswith(b"\n") or error.msg == "Extra data":
                raise
            journal.truncate(last_line_start)
            print_message(f"warning: the last line of {display_path(file)} was cut short, and is dropped")
        else:
            if content[len(stripped) :] not in (b"\n", b"\r\n"):
                journal.truncate(len(stripped))
                journal.write(b"\n")


def open_database(url: str) -> BaseStorage:
    """Connect to the database at an SQLAlchemy URL, or raise an InputError that says why that failed."""
    options = {"pool_pre_ping": True}  # A connection may be idle for hours, so it is tested before use.
    try:
        try:
            return RDBStorage(url, options)
        except SQLAlchemyError:  # Another machine may be creating the tables at this moment.
            time.sleep(1)
            return RDBStorage(url, options)
    except ImportError as error:
        raise InputError(f"--storage: {error.__cause__ or error}; install this database's driver") from None
    except (ArgumentError, ValueError):
        raise InputError(
            "--storage takes a database URL, such as postgresql://user@host/name; "
            "to share a folder, give it as --save-root"
        ) from None
    except SQLAlchemyError as error:
        raise InputError(f"--storage: cannot open the database: {describe_cause(error)}") from None


@contextmanager
def explaining_storage_errors() -> Iterator[None]:
    """Turn a database's error or a full disk in the block into a RunError, which gets no traceback."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise RunError(
            f"the search's database failed: {describe_cause(error)}. The same command goes on"
        ) from None
    except OSError as error:
        if isinstance(error, WriteError) or error.errno not in NO_ROOM:
            raise
        raise RunError(f"could not record the search: {error.strerror}. The same command goes on") from None


def describe_cause(error: BaseException) -> str:
    """Return the first line of the error that caused this one, or of this error if it has no cause."""
    return str(error.__cause__ or error).strip().partition("\n")[0]
