"""The rows of metrics.jsonl."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import shown

METRICS_FILE = "metrics.jsonl"
ROW_KEYS = {"step", "epoch", "split", "checkpoint"}  # labrig's own, beside the user's values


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


def read_rows(folder: Path) -> list[dict[str, Any]]:
    file = folder / METRICS_FILE
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        if not (line.endswith(b"\n") and line.strip()):  # the last may be still being written
            continue
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not (isinstance(row, dict) and "step" in row and "split" in row):
            raise InputError(f"{shown(file)}:{number} is not a row of metrics; remove that line")
        rows.append(row)
    return rows
