"""Turning settings and scores into the text of a table's cells."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

UNSET = "-"  # A cell shows this for a setting or a score that a run does not have.
FORMULA_STARTS = ("=", "+", "-", "@")


def setting_text(value: Any) -> str:
    """Return a setting's value as text: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def printable(text: str) -> str:
    """Return the text with each unprintable character, such as a line break, written as its escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def csv_cell(value: Any) -> Any:
    """Return a value for a CSV file, in a form that a spreadsheet will not run as a formula.

    Numbers and None stay as they are. Text that starts like a formula gets an apostrophe before it.
    """
    if value is None or type(value) in (int, float):
        return value
    text = printable(setting_text(value))
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Return a short display name for each dotted path: its shortest suffix that no other path has.

    For example, `train.scheduler.optimizer_args.lr` may become `lr`. A suffix that is just `class`, or that
    starts with a list index, would be uninformative and is skipped.
    """
    endings_by_path = {}
    for path in paths:
        keys = path.split(".")
        endings_by_path[path] = [".".join(keys[-length:]) for length in range(1, len(keys) + 1)]
    counts = Counter(ending for endings in endings_by_path.values() for ending in endings)
    names = {}
    for path, endings in endings_by_path.items():
        unique_endings = [ending for ending in endings if counts[ending] == 1]
        clear_endings = [
            ending for ending in unique_endings if ending != "class" and not ending[:1].isdigit()
        ]
        names[path] = clear_endings[0] if clear_endings else path
    return names
