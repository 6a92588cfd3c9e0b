"""The rows of coordinates in a label file that a spreadsheet has saved, with a header or with padding."""

import csv
import io
import re
from contextlib import suppress

from data.detection.formats.regions import numbered_lines
from data.files.tables import (
    QUOTED_CELL,
    TEXT_TITLES,
    QuoteError,
    find_layout,
    normalize_title,
    split_rows,
    take_separator_line,
)

STARTS_WITH_NUMBER = re.compile(r'"?[-+.\d]')
MIN_PADDED_ROWS = 3  # In fewer rows, the same number of fields may be a coincidence.


def table_lines(text: str) -> list[tuple[int, str]]:
    """Return `(line number, line)` for each row of a label file, in the form `x1,y1,…,text`."""
    _, text = take_separator_line(text)
    lines = numbered_lines(text)
    if lines and not STARTS_WITH_NUMBER.match(lines[0][1]):
        with suppress(QuoteError):  # The first line is then reported as a row without coordinates.
            if (titled_lines := lines_under_header(text)) is not None:
                return titled_lines
    return without_padding(lines)


def lines_under_header(text: str) -> list[tuple[int, str]] | None:
    """Return the numbered rows of a table with the columns `x1`, `y1` and so on, or None for another file.

    Each row is written anew, with its coordinates in order and then its text.
    """
    separator, title_lines = find_layout(text)
    rows = [row for row in split_rows(text, "", separator) if row.width and row.line > title_lines]
    titles = [normalize_title(title).replace("_", "") for title in rows[0].cells] if rows else []
    columns: list[int] = []
    while f"x{(point := len(columns) // 2 + 1)}" in titles and f"y{point}" in titles:
        columns += [titles.index(f"x{point}"), titles.index(f"y{point}")]
    other_columns = [column for column, title in enumerate(titles) if title and column not in columns]
    text_columns = [column for column in other_columns if titles[column] in TEXT_TITLES] or other_columns
    if len(columns) < 8 or len(text_columns) > 1:
        return None
    lines = []
    for row in rows[1:]:
        if row.width > len(titles):
            return None
        cells = row.cells + [""] * len(titles)
        line = io.StringIO()
        csv.writer(line, delimiter=separator).writerow(cells[column] for column in columns + text_columns)
        lines.append((row.line, line.getvalue().strip()))
    return lines


def without_padding(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Return numbered lines without the empty fields with which a spreadsheet makes all rows equally long.

    If the rows differ in length, a separator at the end of a row belongs to its text.
    """
    for separator in ",;":
        if len(lines) >= MIN_PADDED_ROWS and sum(line.endswith(separator) for _, line in lines) > 1:
            counts = {QUOTED_CELL.sub("", line).count(separator) for _, line in lines}
            if len(counts) == 1 and counts.pop() >= 8:
                return [(number, line.rstrip(separator)) for number, line in lines]
    return lines
