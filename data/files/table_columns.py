"""Telling a table's columns of text from those of numbers, and reading numbers as spreadsheets write them."""

import math
import re
from collections.abc import Iterable, Sequence

from data.files.tables import NUMBER

# In a column of numbers, these cells stand for a missing value, as they do by default in pandas.
MISSING_VALUES = (
    *("", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"),
    *("NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
NO_NUMBER = re.compile(rf"\s*({'|'.join(map(re.escape, MISSING_VALUES))}|(?i:[-+]?inf(inity)?))\s*")
BOOLEAN = re.compile("true|false", re.IGNORECASE)
DECIMAL_COMMA = re.compile(
    r"\s*[-+]?(\d+|[1-9]\d{0,2}([. \xa0\u202f]\d{3})+)(,\d+)?([eE][-+]?\d+)?\s*", re.ASCII
)
# In such a number, the mark may come before the decimals or between the thousands.
UNCLEAR_NUMBER = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*", re.ASCII)
TO_DECIMAL_POINT = str.maketrans(",", ".", ". \xa0\u202f")
TOTAL_TITLES = ("total", "sum", "grand total")


def holds_only(column: Iterable[str], pattern: re.Pattern[str]) -> bool:
    """Return whether a column has values that match `pattern`, and otherwise only missing values."""
    has_match = False
    for cell in column:
        if pattern.fullmatch(cell):
            has_match = True
        elif not NO_NUMBER.fullmatch(cell):
            return False
    return has_match


def is_text(column: Sequence[str]) -> bool:
    """Return whether a column holds texts, in which NA or 007 is a text like any other."""
    cells = set(column)
    return any(cells) and not (holds_only(cells, NUMBER) or holds_only(cells, BOOLEAN))


def marked_numbers(columns: Iterable[Sequence[str]]) -> list[str]:
    """Return the numbers that have a point or a comma, from the columns that hold only numbers."""
    return [
        cell
        for column in columns
        if holds_only(column, DECIMAL_COMMA) or holds_only(column, NUMBER)
        for cell in column
        if "," in cell or "." in cell
    ]


def decimal_mark_of(numbers: Iterable[str]) -> str | None:
    """Return the decimal mark that a table's `numbers` show, or None if all of them are like 1.234."""
    marks = set()
    for number in numbers:
        if not UNCLEAR_NUMBER.fullmatch(number):
            marks.add("." if NUMBER.fullmatch(number) else ",")
    if not marks:
        return None
    return "," if "," in marks else "."


def with_decimal_points(column: Sequence[str]) -> Sequence[str]:
    """Return a column of numbers such as 1.234,5 in the form 1234.5. Any other column is left as it is."""
    if not holds_only(column, DECIMAL_COMMA):
        return column
    return [cell.translate(TO_DECIMAL_POINT) if DECIMAL_COMMA.fullmatch(cell) else cell for cell in column]


def ends_in_totals(columns: Sequence[Sequence[str]]) -> bool:
    """Return whether a table's last row is titled Total or Sum, and has the sums of the rows above it."""
    if len(columns[0]) < 3 or columns[0][-1].strip(" :").lower() not in TOTAL_TITLES:
        return False
    summed_columns = [column for column in columns[1:] if column[-1].strip()]
    for *cells, total in summed_columns:
        numbers = map(float, filter(NUMBER.fullmatch, cells))
        if not (NUMBER.fullmatch(total) and math.isclose(sum(numbers), float(total), rel_tol=1e-3)):
            return False
    return bool(summed_columns)
