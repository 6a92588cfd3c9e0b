"""The rows of metrics.jsonl, which may have been damaged or edited."""

import codecs
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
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


def read_lines(folder: Path) -> Iterator[tuple[bytes, Row | None]]:
    """Yield `(line, parsed row)` for each line of a run's metrics.jsonl. An invalid line's row is None.

    Each yielded line ends in a line feed. An invalid last line without a line ending is left out, since it
    is still being written, or the process was killed while writing it.
    """
    if not (folder / METRICS_FILE).exists():
        return
    with (folder / METRICS_FILE).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for text in file:
            line = text.removesuffix("\n").encode(errors="surrogateescape")
            row = parse_row(line)
            if row or text.endswith("\n"):
                yield line + b"\n", row
            if not text.endswith("\n"):
                return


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
    row["step"] = int(row["step"])
    for key, value in row.items():
        if isinstance(value, dict) or (isinstance(value, float) and not math.isfinite(value)):
            row[key] = as_json(value)
    return row


def is_validation(row: Row) -> bool:
    """Return whether a row holds the scores of a validation, and not of training or the final evaluation."""
    return row["split"] != "train" and "checkpoint" not in row


def is_number(value: Any) -> bool:
    """Return whether the value is an int or a float. True and False do not count."""
    return type(value) in (int, float)


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of a run's metrics.jsonl. Invalid lines are left out, with a warning."""
    return list(stream_rows(folder))


def stream_rows(folder: Path) -> Iterator[Row]:
    """Yield the rows of a run's metrics.jsonl, one at a time, and then warn of any invalid lines."""
    first_bad_number = bad_count = 0
    for number, (line, row) in enumerate(read_lines(folder), 1):
        if row:
            yield row
        elif line.strip():
            first_bad_number = first_bad_number or number
            bad_count += 1
    if bad_count:
        more = f", as are {bad_count - 1} more" if bad_count > 1 else ""
        place = f"{display_path(folder / METRICS_FILE)}:{first_bad_number}"
        log.warning(f"{place} is not a row of metrics and is left out{more}; fix or remove that line")


def history_until(folder: Path, is_earlier: Callable[[Row], bool], size: int) -> bytes:
    """Return the content of a run's metrics.jsonl without the rows logged after a checkpoint, for a resume.

    Args:
        is_earlier: Returns whether a row was logged before the checkpoint.
        size: The file's size in bytes when the checkpoint was saved. If the result has a different size, the
            file was edited, and a warning is logged.
    """
    earlier_rows = b"".join(line for line, row in read_lines(folder) if row and is_earlier(row))
    if len(earlier_rows) == size:
        return earlier_rows
    # An invalid line has no step to show when it was written, so it is kept.
    history = b"".join(line for line, row in read_lines(folder) if row is None or is_earlier(row))
    if len(history) != size:
        file = display_path(folder / METRICS_FILE)
        log.warning(f"{file} was changed after the checkpoint; the earlier rows stay as they are now")
    return history
