"""Opening Optuna's storage: a journal in the search's folder, or a database."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from concern.errors import InputError, RunError
from concern.files import make_folder, shown
from concern.streams import tell

JOURNAL = "optuna.log"
STALE_SECONDS = 10  # after which the journal's lock counts as left by a killed process


def open_storage(folder: Path, url: str | None) -> BaseStorage:
    return open_database(url) if url else open_journal(make_folder(folder, "--save-root") / JOURNAL)


def open_journal(file: Path) -> BaseStorage:
    lock = JournalFileOpenLock(str(file), grace_period=STALE_SECONDS)
    try:
        lock.acquire()
        try:
            mend_ending(file)
        finally:
            lock.release()
        return JournalStorage(JournalFileBackend(str(file), lock))
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        cause = repr(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"the line {error.doc[:60]!r} is not one JSON object"
        raise InputError(
            f"{shown(file)} is damaged: {cause}. Mend or restore it, or give a --tag to start another search"
        ) from None


def mend_ending(file: Path) -> None:
    """Optuna would add its next line to one that a full disk cut short, or that an editor left unended."""
    with file.open("a+b") as journal:
        journal.seek(0)
        content = journal.read()
        lines = content.rstrip()
        start = lines.rfind(b"\n") + 1
        if not lines:
            return
        try:
            json.loads(lines[start:])
        except json.JSONDecodeError as error:
            if content.endswith(b"\n") or error.msg == "Extra data":
                raise
            journal.truncate(start)
            tell(f"warning: the last line of {shown(file)} was cut short, and is dropped")
        else:
            if content[len(lines) :] not in (b"\n", b"\r\n"):
                journal.truncate(len(lines))
                journal.write(b"\n")


def open_database(url: str) -> BaseStorage:
    options = {"pool_pre_ping": True}  # a connection may be idle for hours
    try:
        try:
            return RDBStorage(url, options)
        except SQLAlchemyError:  # another machine may be making the tables just now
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
        raise InputError(f"--storage: cannot open the database: {cause_of(error)}") from None


@contextmanager
def explaining_storage_errors() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise RunError(f"the search's database failed: {cause_of(error)}. The same command goes on") from None


def cause_of(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]
