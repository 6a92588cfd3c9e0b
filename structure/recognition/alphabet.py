"""The alphabet of a recogniser, which is the set of characters that it can read."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path

from concern.byte_order_marks import marked_encoding
from concern.errors import InputError
from concern.files import display_path

MAX_ALPHABET_BYTES = 2**20  # All of Unicode's letters take about half of this.


def read_alphabet(path: Path) -> str:
    """Return the distinct characters of a text file, sorted, with a space and no other whitespace.

    Raise InputError if the file cannot be read, is too large, is empty, or is not UTF-8 and has no
    byte order mark.
    """
    try:
        if path.stat().st_size > MAX_ALPHABET_BYTES:
            raise InputError(
                f"the alphabet {display_path(path)} passes the limit of 1 MiB; list each character once"
            )
        lines = path.read_text(encoding=marked_encoding(path) or "utf-8").splitlines()
    except OSError as error:
        raise InputError(f"cannot read the alphabet {path.absolute()}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the alphabet {display_path(path)} is not UTF-8; save it as that") from None
    text = "".join(unicodedata.normalize("NFC", line) for line in lines)
    characters = {character for character in text if not character.isspace()}
    if "\0" in characters:
        raise InputError(f"the alphabet {display_path(path)} looks like UTF-16; save it as UTF-8")
    if not characters:
        raise InputError(
            f"the alphabet {display_path(path)} is empty; list its characters, or remove `alphabet`"
        )
    return "".join(sorted(characters | {" "}))


def describe_counts(counts: Mapping[str, int], limit: int = 12) -> str:
    """Return up to `limit` of the commonest characters with their counts, as in `'é' × 3, 'ß' × 1`."""
    commonest_first = sorted(counts, key=lambda character: (-counts[character], character))
    parts = [f"{character!r} × {counts[character]}" for character in commonest_first[:limit]]
    if len(counts) > limit:
        parts.append("…")
    return ", ".join(parts)
