"""The rows of metrics.jsonl, which may have been damaged or edited."""

import codecs
import json
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from concern.files import display_path

log = logging.getLogger("labrig")

METRICS_FILE = "metrics.jsonl"
ROW_KEYS = {"step", "epoch", "split", "checkpoint"}  # labrig puts these into a row, beside the user's values.

Row = dict[str, Any]


def metric_name(name: object, taken: set[str] = ROW_KEYS) -> str:
    """Return a user's name for a logged value, with `_` appended if labrig has `taken` that key in a row."""
    return f"{name}_" if name in taken else str(name)


def as_json(value: Any) -> Any:
    """Return a value or nested mappings with None in place of NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_lines(folder: Path) -> list[tuple[bytes, Row | None]]:
    """Return each line of a run's metrics.jsonl, with its row, or with None if the line is no row.

    Each line ends in a plain line feed. A last line that is no row and lacks its end is left out, since it
    is still being written, or a kill cut it short.
    """
    file = folder / METRICS_FILE
    content = file.read_bytes() if file.exists() else b""
    lines = [(line + b"\n", parse_row(line)) for line in content.removeprefix(codecs.BOM_UTF8).splitlines()]
    if lines and lines[-1][1] is None and not content.endswith((b"\n", b"\r")):
        lines.pop()
    return lines


def parse_row(line: bytes) -> Row | None:
    """Return the row in a line of UTF-8, or None unless it is a JSON object with a `split` and a `step`."""
    try:
        row = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    if not (isinstance(row, dict) and isinstance(row.get("split"), str)):
        return None
    if not (is_number(row.get("step")) and row["step"] % 1 == 0):
        return None
    if row.get("checkpoint") is None:  # A table that is written back has every column in every row.
        row.pop("checkpoint", None)
    return as_json(row | {"step": int(row["step"])})


def is_validation(row: Row) -> bool:
    """Return whether a row holds the scores of a validation, and not of training or the final evaluation."""
    return row["split"] != "train" and "checkpoint" not in row


def is_number(value: Any) -> bool:
    """Return whether the value is an int or a float. True and False do not count."""
    return type(value) in (int, float)


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of a run's metrics.jsonl. Lines that are no rows are left out, with a warning."""
    lines = read_lines(folder)
    if bad_numbers := [number for number, (line, row) in enumerate(lines, 1) if row is None and line.strip()]:
        more = f", as are {len(bad_numbers) - 1} more" if len(bad_numbers) > 1 else ""
        place = f"{display_path(folder / METRICS_FILE)}:{bad_numbers[0]}"
        log.warning(f"{place} is not a row of metrics and is left out{more}; mend or remove that line")
    return [row for _, row in lines if row]


def history_until(folder: Path, is_earlier: Callable[[Row], bool], size: int) -> bytes:
    """Return the content of a run's metrics.jsonl without the rows that came after a checkpoint.

    Args:
        is_earlier: Tells whether a row was logged before the checkpoint.
        size: The file's length in bytes at the checkpoint. If the result has another, there is a warning.
    """
    lines = read_lines(folder)
    earlier_rows = b"".join(line for line, row in lines if row and is_earlier(row))
    if len(earlier_rows) == size:
        return earlier_rows
    # Nothing says when a line that is no row was written, so it stays.
    history = b"".join(line for line, row in lines if row is None or is_earlier(row))
    if len(history) != size:
        file = display_path(folder / METRICS_FILE)
        log.warning(f"{file} was changed after the checkpoint; the earlier rows stay as they are now")
    return history
