"""Reading single fields of a JSON object or an XML element, in the spellings that labelling tools use."""

from collections.abc import Callable, Mapping
from typing import Any

from data.detection.formats.regions import StatedSize

TEXT_KEYS = ("text", "transcription", "utf8_string")  # A region's text is usually in one of these fields.

# This returns a region's text, given its fields and the names of those that usually hold the text.
TextReader = Callable[[Mapping[str, Any], tuple[str, ...]], str]


def usual_text(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Return the text in the first of the fields `keys` that has any, or "" if none has."""
    for key in keys:
        if text := as_text(fields.get(key)):
            return text
    return ""


def size_in(record: Mapping[str, Any], keys: tuple[str, str] = ("width", "height")) -> StatedSize:
    """Return the image's width and height from a record's two `keys`, or None if one is missing or 0."""
    width, height = (int(float(record.get(key) or 0)) for key in keys)
    return (width, height) if width and height else None


def as_text(value: Any) -> str:
    """Return a field's value as a stripped string. None becomes "", the empty string."""
    return "" if value is None else str(value).strip()


def is_flag_set(record: Mapping[str, Any], key: str) -> bool:
    """Return whether the flag `key` of a record is true. It may be a string, such as "0" or "true".

    A missing flag is false, and a value that is neither true nor false raises a ValueError.
    """
    text = str(record.get(key) or 0).strip().lower()
    if text not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise ValueError(f"`{key}` must be 0, 1, true or false, not {text!r:.30}")
    return text in ("1", "1.0", "true")
