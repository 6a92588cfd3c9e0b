"""Keeping texts such as `NA` in the CSV files that only pandas reads, as it does compressed ones."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from data.files.table_columns import MISSING_VALUES

MISSING_OPTIONS = {"keep_default_na", "na_values", "na_filter"}  # These tell pandas what is missing.
INSPECTED_ROWS = 10_000


def load_keeping_texts(load_dataset: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Return the result of `load_dataset`, in whose CSV columns of texts only an empty cell is missing.

    The files are loaded a second time if the first loading shows that a text such as `NA` may be lost.
    """
    loaded = load_dataset(**arguments)
    splits = list(loaded.values()) if isinstance(loaded, dict) else [loaded]
    if MISSING_OPTIONS & arguments.keys() or any(split.info.builder_name != "csv" for split in splits):
        return loaded
    columns = [column for split in splits for column in columns_at_risk(split).items()]
    text_titles = {title for title, is_at_risk in columns if is_at_risk}
    if not text_titles:
        return loaded
    missing = {title: ("",) if title in text_titles else MISSING_VALUES for title, _ in columns}
    if arguments.get("header", "infer") is None and not arguments.keys() & {"names", "column_names"}:
        missing = {int(title): values for title, values in missing.items()}  # pandas numbers the columns.
    return load_dataset(**arguments, keep_default_na=False, na_values=missing)


def columns_at_risk(dataset: Any) -> dict[Any, bool]:
    """Return for each column's title whether it holds texts, and has a missing value or may get one later.

    A column that has nothing but missing values may hold texts too.
    """
    if hasattr(dataset, "data"):
        columns = zip(dataset.column_names, dataset.data.columns, strict=True)
        return {
            title: column.null_count >= (1 if "string" in str(column.type) else len(column))
            for title, column in columns
        }
    first_rows: dict[str, list[Any]] = next(deepcopy(dataset).iter(batch_size=INSPECTED_ROWS), {})
    return {
        title: any(isinstance(cell, str) for cell in cells) or all(cell is None for cell in cells)
        for title, cells in first_rows.items()
    }
