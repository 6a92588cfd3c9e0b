"""Reading text and label files, with a limit on their size and plain messages for what goes wrong."""

import codecs
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from concern.byte_order_marks import marked_encoding
from concern.errors import InputError

GIB = 2**30
MAX_TEXT_BYTES = 4 * GIB


def python_encoding(name: str) -> str:
    """Return the Python codec with which to read text in the encoding `name`, or raise a ValueError.

    For UTF-8 that is `utf-8-sig`, which also drops the byte order mark that Windows programs write.
    """
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


Encoding = Annotated[str, AfterValidator(python_encoding)]


def read_text(
    file: Path,
    encoding: str,
    max_bytes: int = MAX_TEXT_BYTES,
    allow_nul: bool = False,
    limit: int | None = None,
) -> str:
    """Return a file's text, or raise an InputError if it is missing, too large or in another encoding.

    A byte order mark overrules `encoding`. UTF-16 without that mark may decode as UTF-8 without an error, but
    is then full of NUL characters. So a NUL is treated as a wrong encoding, unless `allow_nul` is set. With
    `limit`, only that many characters are read, from a file of any size.
    """
    advice = "give its `encoding`, such as utf-16 or cp1252"
    try:
        with checking_file(file, math.inf if limit else max_bytes):
            encoding = marked_encoding(file) or encoding
            with file.open(encoding=encoding) as stream:
                text = stream.read(limit)
    except UnicodeError:
        raise InputError(f"{file} is not {encoding.removesuffix('-sig')} text; {advice}") from None
    if not allow_nul and "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{file}:{line} has a NUL character; remove that from the file, or {advice}")
    return text


def read_bytes(file: Path, max_bytes: int) -> bytes:
    """Return a file's bytes, or raise an InputError if it is missing or has more than `max_bytes`."""
    with checking_file(file, max_bytes):
        return file.read_bytes()


@contextmanager
def checking_file(file: Path, max_bytes: float) -> Iterator[None]:
    """Refuse a file of more than `max_bytes`, and turn an OSError in the `with` block into an InputError."""
    try:
        if file.stat().st_size > max_bytes:
            if max_bytes < GIB:
                raise InputError(f"{file} is larger than the limit of {max_bytes // 2**20} MiB")
            raise InputError(
                f"{file} passes the limit of {max_bytes // GIB} GiB; split it, and join the datasets"
            )
        yield
    except FileNotFoundError:
        raise InputError(f"there is no file {file.absolute()}") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
