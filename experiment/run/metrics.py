"""The rows of metrics.jsonl, which may have been damaged or edited."""

import codecs
import json
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from concern.files import shown

log = logging.getLogger("labrig")

METRICS_FILE = "metrics.jsonl"
ROW_KEYS = {"step", "epoch", "split", "checkpoint"}  # labrig's own, beside the user's values

Row = dict[str, Any]


def metric_name(name: object, taken: set[str] = ROW_KEYS) -> str:
    """A user's name for a value, kept apart from the keys that labrig puts in the same row."""
    return f"{name}_" if name in taken else str(name)


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_lines(folder: Path) -> list[tuple[bytes, Row | None]]:
    """Each line in UTF-8 with a plain line end, and its row if it is one."""
    file = folder / METRICS_FILE
    content = file.read_bytes() if file.exists() else b""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    lines = [(line + b"\n", row_of(line)) for line in content.removeprefix(codecs.BOM_UTF8).splitlines()]
    if lines and lines[-1][1] is None and not content.endswith((b"\n", b"\r")):
        lines.pop()  # it is still being written, or a kill cut it short
    return lines


def row_of(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(row, dict) and isinstance(row.get("split"), str)):
        return None
    if not (is_number(row.get("step")) and row["step"] % 1 == 0):
        return None
    if row.get("checkpoint") is None:  # a table that is written back has every column in every row
        row.pop("checkpoint", None)
    return as_json(row | {"step": int(row["step"])})


def is_validation(row: Row) -> bool:
    return row["split"] != "train" and "checkpoint" not in row


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def read_rows(folder: Path) -> list[Row]:
    """Other lines are left out, with a warning."""
    lines = read_lines(folder)
    if wrong := [number for number, (line, row) in enumerate(lines, 1) if row is None and line.strip()]:
        more = f", as are {len(wrong) - 1} more" if len(wrong) > 1 else ""
        place = f"{shown(folder / METRICS_FILE)}:{wrong[0]}"
        log.warning(f"{place} is not a row of metrics and is left out{more}; mend or remove that line")
    return [row for _, row in lines if row]


def history_until(folder: Path, is_earlier: Callable[[Row], bool], size: int) -> bytes:
    """The file without the rows that came after a checkpoint, at which it had `size` bytes."""
    lines = read_lines(folder)
    rows = b"".join(line for line, row in lines if row and is_earlier(row))
    if len(rows) == size:
        return rows
    # Nothing says when a line that is no row was written, so it stays.
    kept = b"".join(line for line, row in lines if row is None or is_earlier(row))
    if len(kept) != size:
        file = shown(folder / METRICS_FILE)
        log.warning(f"{file} was changed after the checkpoint; the earlier rows stay as they are now")
    return kept
