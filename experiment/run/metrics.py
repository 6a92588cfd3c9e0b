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
ROW_KEYS = {"step", "epoch", "split", "checkpoint"}  # labrig adds these to the user's values in a row.

Row = dict[str, Any]


def metric_name(name: object, taken: set[str] = ROW_KEYS) -> str:
    """Return the key under which a user's value is logged: `name`, with `_` appended if it is in `taken`.

    For example, a metric called `step` is logged as `step_`, so that it does not overwrite the row's step.
    """
    return f"{name}_" if name in taken else str(name)


def as_json(value: Any) -> Any:
    """Return `value` with NaN and infinity, which JSON lacks, replaced by None, also in nested mappings."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_lines(folder: Path) -> list[tuple[bytes, Row | None]]:
    """Return `(line, parsed row)` for each line of a run's metrics.jsonl. An invalid line's row is None.

    Each returned line ends in a line feed. An invalid last line without a line ending is left out, since it
    is still being written, or the process was killed while writing it.
    """
    file = folder / METRICS_FILE
    content = file.read_bytes() if file.exists() else b""
    lines = [(line + b"\n", parse_row(line)) for line in content.removeprefix(codecs.BOM_UTF8).splitlines()]
    if lines and lines[-1][1] is None and not content.endswith((b"\n", b"\r")):
        lines.pop()
    return lines


def parse_row(line: bytes) -> Row | None:
    """Parse a line of metrics.jsonl. Return None unless it is a JSON object with a `split` and a `step`."""
    try:
        row = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    if not (isinstance(row, dict) and isinstance(row.get("split"), str)):
        return None
    if not (is_number(row.get("step")) and row["step"] % 1 == 0):
        return None
    if row.get("checkpoint") is None:  # A file rewritten from a table, as by pandas, has null here.
        row.pop("checkpoint", None)
    return as_json(row | {"step": int(row["step"])})


def is_validation(row: Row) -> bool:
    """Return whether a row holds the scores of a validation, and not of training or the final evaluation."""
    return row["split"] != "train" and "checkpoint" not in row


def is_number(value: Any) -> bool:
    """Return whether the value is an int or a float. True and False do not count."""
    return type(value) in (int, float)


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of a run's metrics.jsonl. Invalid lines are left out, with a warning."""
    lines = read_lines(folder)
    if bad_line_numbers := [
        number for number, (line, row) in enumerate(lines, 1) if row is None and line.strip()
    ]:
        more = f", as are {len(bad_line_numbers) - 1} more" if len(bad_line_numbers) > 1 else ""
        place = f"{display_path(folder / METRICS_FILE)}:{bad_line_numbers[0]}"
        log.warning(f"{place} is not a row of metrics and is left out{more}; fix or remove that line")
    return [row for _, row in lines if row]


def history_until(folder: Path, is_earlier: Callable[[Row], bool], size: int) -> bytes:
    """Return the content of a run's metrics.jsonl without the rows logged after a checkpoint, for a resume.

    Args:
        is_earlier: Returns whether a row was logged before the checkpoint.
        size: The file's size in bytes when the checkpoint was saved. If the result has a different size, the
            file was edited, and a warning is logged.
    """
    lines = read_lines(folder)
    earlier_rows = b"".join(line for line, row in lines if row and is_earlier(row))
    if len(earlier_rows) == size:
        return earlier_rows
    # An invalid line has no step to show when it was written, so it is kept.
    history = b"".join(line for line, row in lines if row is None or is_earlier(row))
    if len(history) != size:
        file = display_path(folder / METRICS_FILE)
        log.warning(f"{file} was changed after the checkpoint; the earlier rows stay as they are now")
    return history
