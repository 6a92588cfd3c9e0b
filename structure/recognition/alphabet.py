"""The characters that a recogniser can give."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path

from concern.errors import InputError
from concern.files import display_path

LARGEST_FILE = 2**20  # bytes; all of Unicode's letters take about half of that


def read_alphabet(path: Path) -> str:
    """Every character of the file, however they are laid out in lines, and the space."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(
                f"the alphabet {display_path(path)} passes the limit of 1 MiB; list each character once"
            )
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read the alphabet {path.absolute()}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the alphabet {display_path(path)} is not UTF-8; save it as that") from None
    characters = {one for line in lines for one in unicodedata.normalize("NFC", line) if not one.isspace()}
    if "\0" in characters:
        raise InputError(f"the alphabet {display_path(path)} looks like UTF-16; save it as UTF-8")
    if not characters:
        raise InputError(
            f"the alphabet {display_path(path)} is empty; list its characters, or remove `alphabet`"
        )
    return "".join(sorted(characters | {" "}))


def tally(counts: Mapping[str, int], most: int = 12) -> str:
    """As in `'é' × 3, 'ß' × 1`."""
    commonest = sorted(counts, key=lambda one: (-counts[one], one))
    listed = [f"{one!r} × {counts[one]}" for one in commonest[:most]]
    return ", ".join([*listed, "…"] if len(counts) > most else listed)
