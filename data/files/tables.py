"""Splitting a CSV file into rows of cells, without what a spreadsheet or an export adds around the table."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import NamedTuple

from concern.errors import InputError

SEPARATORS = ",;\t|"  # Of two separators that fit a table equally well, the earlier is taken.
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
# These are the usual titles of a column of transcriptions. The first is labrig's own, and has priority.
TEXT_TITLES = ("text", "label", "words", "transcription")
INSPECTED_ROWS = 50  # The separator and the header are found from this many rows.
MAX_CELL_CHARACTERS = 2**31 - 1


class TableRow(NamedTuple):
    """The cells of one row of a table, with the number of the line on which the row starts, from 1."""

    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last one that has more than spaces."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


class QuoteError(InputError):
    """A quote in a table is not closed, or text follows the closing quote."""


def take_separator_line(content: str) -> tuple[str | None, str]:
    """Return the separator that Excel's first line `sep=;` declares, or None, and the rest of the content.

    That line is left empty, so that the other lines keep their numbers.
    """
    match = SEPARATOR_LINE.match(content)
    return (match[1], content[match.end() :]) if match else (None, content)


def split_rows(
    content: str, source: object, separator: str, *, skip_spaces: bool = True, has_quoting: bool = True
) -> Iterator[TableRow]:
    """Yield each row of a CSV file, other than empty lines. Raise a QuoteError for a stray quote.

    Args:
        content: The text of the file.
        source: The name of the file, for messages.
        separator: The character between two cells.
        skip_spaces: Drop the spaces that follow a separator.
        has_quoting: Whether a cell may be put in quotes. If not, quotes belong to the text.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)  # The default limit is less than a long document.
    reader = csv.reader(
        io.StringIO(content),
        delimiter=separator,
        skipinitialspace=skip_spaces,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if cells:
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise QuoteError(f"{source}:{line}: a quote is not closed, or text follows it") from None


def count_title_rows(rows: list[TableRow], *, must_be_set_apart: bool = True) -> int:
    """Return how many of the first `rows` are titles or comments above a table of several columns.

    A title fills only its first cell, as does the header of a single column. With `must_be_set_apart`, a
    title must therefore also be padded with separators, or have an empty row below it.
    """
    for count, (row, next_row) in enumerate(pairwise(rows)):
        is_comment = row.cells[0].startswith("#") and (row.width == 1 or row.width != rows[-1].width)
        is_set_apart = len(row.cells) > 1 or next_row.line > row.line + 1
        if not (is_comment or (row.width == 1 and (is_set_apart or not must_be_set_apart))):
            return count
    return len(rows) - 1 if rows and rows[-1].width > 1 else 0


def starts_with_header(rows: list[TableRow]) -> bool:
    """Return whether a table's first row looks like a header.

    It does if one of its cells stands above a column of numbers, or of repeating labels that differ from it.
    """
    for title, *cells in zip(*(row.cells for row in rows), strict=False):
        are_labels = len(set(cells)) < len(cells) and title not in cells
        if cells and (are_labels or all(map(NUMBER.fullmatch, cells))):
            return True
    return False


def find_layout(content: str, separators: str = SEPARATORS) -> tuple[str, int]:
    """Return which of `separators` divides a table, and the number of lines above the table's header.

    It is the separator with which the most rows fit under the header. If it divides too few rows, the table
    has one column, and the first of `separators` is returned.
    """
    best_layout, best_count = (separators[0], 0), 0
    for separator in separators:
        rows: list[TableRow] = []
        with suppress(QuoteError):  # The rows above a stray quote are enough to go by.
            filled_rows = (row for row in split_rows(content, "", separator) if row.width)
            rows.extend(islice(filled_rows, INSPECTED_ROWS))
        if not rows:
            continue
        title_count = count_title_rows(rows, must_be_set_apart=False)
        if not starts_with_header(rows[title_count:]):
            title_count = count_title_rows(rows)
        header = rows[title_count]
        if title_count and any(map(NUMBER.fullmatch, header.cells)):  # That row is data, and no header.
            title_count, header = 0, rows[0]
        width = len(header.cells)
        count = sum(len(row.cells) > 1 and row.width <= width for row in rows[title_count:])
        is_table = width > 1 and (not title_count or 2 * count >= len(rows))
        if is_table and count > best_count:
            best_layout, best_count = (separator, header.line - 1), count
    return best_layout


def find_overlong_rows(rows: list[TableRow], width: int, separator: str) -> list[TableRow]:
    """Return the rows that have more than `width` cells, apart from empty cells that only pad the table.

    An empty last cell may also be the end of a text such as `Dear all,`. It is padding if every row has it,
    or if the file puts its texts with separators in quotes, since it would then have quoted that text too.
    """
    long_rows = [row for row in rows if len(row.cells) > width]
    if not long_rows:
        return []
    is_padded = len(long_rows) == len(rows) or any(separator in cell for row in rows for cell in row.cells)
    return [row for row in long_rows if row.width > width or not is_padded]


def normalize_title(title: str) -> str:
    """Return a column's title in lower case, with underscores for its inner spaces."""
    return title.strip().lower().replace(" ", "_")
