"""Opening Optuna's storage: a journal in the search's folder, or a database."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from concern.errors import InputError, RunError
from concern.files import make_folder, shown

JOURNAL = "optuna.log"
STALE_SECONDS = 10  # after which the journal's lock counts as left by a killed process


def open_storage(folder: Path, url: str | None) -> BaseStorage:
    return open_database(url) if url else open_journal(make_folder(folder, "--save-root") / JOURNAL)


def open_journal(file: Path) -> BaseStorage:
    lock = JournalFileOpenLock(str(file), grace_period=STALE_SECONDS)
    lock.acquire()
    try:
        drop_unfinished_line(file)
    finally:
        lock.release()
    try:
        return JournalStorage(JournalFileBackend(str(file), lock))
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        cause = (
            f"the line {error.doc[:60]!r} is no JSON" if isinstance(error, JSONDecodeError) else repr(error)
        )
        raise InputError(
            f"{shown(file)} is damaged: {cause}. Mend or restore it, or give a --tag to start another search"
        ) from None


def drop_unfinished_line(file: Path) -> None:
    """A full disk or a power cut may leave one, to which Optuna would add its next."""
    with file.open("a+b") as journal:
        journal.seek(0)
        content = journal.read()
        if content and not content.endswith(b"\n"):
            journal.truncate(content.rfind(b"\n") + 1)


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
