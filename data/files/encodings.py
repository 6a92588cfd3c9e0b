"""Text files and their encodings."""

import codecs
from pathlib import Path

from concern.errors import InputError

LARGEST_BYTES = 4 << 30


def python_encoding(name: str) -> str:
    """The codec to read with: for UTF-8, the one that also drops a BOM."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def read_text(file: Path, encoding: str) -> str:
    try:
        if file.stat().st_size > LARGEST_BYTES:
            raise InputError(
                f"{file} passes the limit of {LARGEST_BYTES >> 30} GiB; split it, and join the datasets"
            )
        text = file.read_text(encoding)
    except FileNotFoundError:
        raise InputError(f"there is no file {file.absolute()}") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:  # as when UTF-16 is read as UTF-8
        name = encoding.removesuffix("-sig")
        raise InputError(f"{file} is not {name} text; give its `encoding`, such as utf-16 or cp1252")
    return text
