"""Finding the columns of a Hugging Face dataset by their titles, and reading its texts and labels."""

import math
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from concern.errors import InputError, suggest
from data.files.hub_loading import with_texts
from data.files.table_columns import MISSING_VALUES
from data.files.tables import NUMBER, SEPARATORS, normalize_title
from data.loading.hugging_face import copy_stages

LABEL_COLUMNS = ("label", "labels")  # transformers' models and collators look for labels under these names.


def columns_of(dataset: Any) -> list[str]:
    """Return the titles of a dataset's columns. A stream may not know them, so a copy of it gives a row."""
    return dataset.column_names or list(next(iter(copy_stages(dataset)), {}))


def with_columns(dataset: Any, texts: Collection[str], others: Collection[str]) -> Any:
    """Return a dataset whose columns are spelt as in `texts` and `others`, and hold typed text in `texts`.

    A title may differ in its letter case and its spaces. If one does, the whole header is taken to be in
    another case, so a column such as `Label` gets its usual name too.
    """
    columns = columns_of(dataset)
    new_titles = respellings(columns, [*texts, *others])
    if new_titles:
        new_titles = respellings(columns, LABEL_COLUMNS) | new_titles
    dataset = with_texts(dataset, [column for column in columns if new_titles.get(column, column) in texts])
    return dataset.rename_columns(new_titles) if new_titles else dataset


def respellings(columns: list[str], titles: Sequence[str]) -> dict[str, str]:
    """Return `{column: title}` for each of `titles` that just one of `columns` has in another spelling."""
    new_titles = {}
    for title in titles:
        matches = [column for column in columns if normalize_title(column) == normalize_title(title)]
        if len(matches) == 1 and matches[0] not in titles:
            new_titles[matches[0]] = title
    return new_titles


def require_column(column: str, columns: list[str], argument: str) -> None:
    """Raise an InputError if `column`, which the setting `argument` names, is not among `columns`."""
    if column in columns:
        return
    advice = suggest(column, columns)
    if len(columns) == 1 and (separators := set(columns[0]) & set(SEPARATORS)):
        advice = f"give load_dataset the separator {min(separators)!r} as `sep`"
    elif any(title.startswith("Unnamed: ") for title in columns[1:]):  # pandas names an untitled column so.
        advice += "; if the titles are in a later row, give load_dataset the lines above it as `skiprows`"
    raise InputError(f"`{argument}`: the dataset has no column `{column}`; {advice}")


def is_changed_by_reading(name: str) -> bool:
    """Return whether a label's name is lost in a column of numbers, as 007, 1.10 and None are."""
    if NUMBER.fullmatch(name):
        return name != name_of(float(name))
    return name in MISSING_VALUES


def name_of(label: Any) -> str:
    """Return a label as text. A CSV's integers are floats if any cell is empty, so 3.0 has the name 3."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def loosen(name: str) -> str:
    """Return a label's name in a form that ignores letter case, outer spaces and how accents are encoded."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def require_text(value: Any) -> str:
    """Return a cell's value if it is a string, and otherwise raise an InputError.

    The message has no subject, because the caller puts the row and the column's name in front of it.
    """
    if value is None:
        raise InputError(
            "holds None, which is no text; give the row a text, or remove it; if the file has a text such as "
            "NA there, give load_dataset `keep_default_na: false`"
        )
    if not isinstance(value, str):
        raise InputError(f"holds {value!r:.40}, which is no text")
    return value


def convert_label(value: Any, label_numbers: dict[str, int]) -> Any:
    """Convert a label, or a list of labels, to class numbers by looking it up in `label_numbers`.

    If `label_numbers` is empty, a numeric label is returned as a number. Raise an InputError for an empty or
    unknown label. Its message has no subject, because the caller puts the row and the column's name in front.
    """
    if isinstance(value, list):
        return [convert_label(item, label_numbers) for item in value]
    is_empty_text = isinstance(value, str) and not value
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_empty_text or is_nan:
        advice = "give the row a label, or remove it"
        # pandas reads such a name as an empty cell, if the user's own code calls `load_dataset`.
        if lost_names := [name for name in label_numbers if name in MISSING_VALUES]:
            advice += f"; if the file has {lost_names[0]} there, give load_dataset `keep_default_na: false`"
        raise InputError(f"is empty; {advice}")
    if not label_numbers:
        return parse_number(value) if isinstance(value, str) else value
    name = name_of(value)
    if name in label_numbers:
        return label_numbers[name]
    numbers = [number for listed_name, number in label_numbers.items() if loosen(listed_name) == loosen(name)]
    if len(numbers) != 1:
        raise InputError(
            f"holds {name!r:.40}, which is not among the `label_names`: {', '.join(label_numbers):.200}"
        )
    return numbers[0]


def parse_number(label: str) -> int | float:
    """Return the number in a label that is stored as text, or raise an InputError without a subject.

    One word makes a whole column of numbers a column of texts, and the error must name that word's row.
    """
    if not NUMBER.fullmatch(label):
        raise InputError(
            f"holds the text {label!r:.40}; list all labels as `label_names`, in one order for all splits, "
            "or write a plain number such as -1250.5"
        )
    return int(label) if label.strip().lstrip("+-").isdigit() else float(label)
