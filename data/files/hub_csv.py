"""Working out how Hugging Face's `load_dataset` must read a CSV file to get each cell as it was typed."""

import csv
import io
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from concern.byte_order_marks import marked_encoding
from concern.errors import InputError
from data.files.defaults import DefaultChoices
from data.files.encodings import python_encoding, read_text
from data.files.table_columns import (
    decimal_mark_of,
    ends_in_totals,
    is_text,
    marked_numbers,
    with_decimal_points,
)
from data.files.tables import (
    SEPARATORS,
    QuoteError,
    TableRow,
    find_layout,
    find_overlong_rows,
    normalize_title,
    split_rows,
    take_separator_line,
)

log = logging.getLogger("labrig")

# These are the options of `load_dataset` that CsvTable obeys, each with a pattern for the `repr` of a value.
CSV_OPTIONS = {
    "sep": r"'(.|\\t)'",
    "delimiter": r"'(.|\\t)'",
    "encoding": "'.+'",
    "skiprows": r"\d+",
    "decimal": "'[.,]'",
    "quoting": "[03]",
}


class CsvTable:
    """The titles and the columns of a CSV file, without whatever surrounds the table.

    Attributes:
        titles: The titles of the columns.
        columns: The cells of each column. Numbers have decimal points.
        lines: The line on which each row starts.
        separator: The character between two cells in the file.
        is_plain: Whether pandas finds the same cells in the file, given the user's options and the separator.
        is_whole: Whether the file was read to its end.
    """

    def __init__(
        self, file: Path, options: Mapping[str, Any], text_titles: Collection[str], limit: int | None = None
    ) -> None:
        """Read a table, or raise an InputError that names the line which is wrong.

        Args:
            file: The CSV file.
            options: The user's values of the CSV_OPTIONS. The others are inferred, and kept in `defaults`.
            text_titles: The columns that hold texts, even if these look like numbers.
            limit: Read only about this many characters.
        """
        self.file = file
        self.options = options
        self.defaults = DefaultChoices()
        encoding = encoding_in(options)
        content = read_text(file, encoding, limit=limit)
        self.is_whole = limit is None or len(content) < limit
        self.separator, rest = self.find_table(content)
        header, *rows = self.split(rest)
        self.titles = self.titles_of(header, rows)
        self.lines = [row.line for row in rows]
        width = len(self.titles)
        cells = [row.cells[:width] + [""] * (width - len(row.cells)) for row in rows]
        self.columns: list[Sequence[str]] = list(zip(*cells, strict=True))
        are_numbers_plain = self.clean_numbers(text_titles)
        self.is_plain = (
            are_numbers_plain
            and marked_encoding(file) in (None, encoding)
            and self.has_only([self.titles, *cells], content)
        )

    def find_table(self, content: str) -> tuple[str, str]:
        """Return the separator, and the content with the lines above the table's header left empty."""
        stated_separator, content = take_separator_line(content)
        declared_separator = self.options.get("delimiter") or self.options.get("sep")
        title_lines = self.options.get("skiprows", 0)
        separator, inferred_lines = find_layout(
            empty_first_lines(content, title_lines), declared_separator or stated_separator or SEPARATORS
        )
        if not declared_separator and separator != ",":
            self.defaults.record("sep", '"\\t"' if separator == "\t" else f'"{separator}"')
        if "skiprows" not in self.options and inferred_lines:
            title_lines = inferred_lines
            self.defaults.record("skiprows", title_lines)
        return separator, empty_first_lines(content, title_lines)

    def split(self, content: str) -> list[TableRow]:
        """Return the header and the non-empty rows below it. Raise an InputError if it has none."""
        header_line = content.lstrip().partition("\n")[0]
        # Spaces may belong to a text, unless the header shows that they follow every separator.
        skip_spaces = 0 < header_line.count(self.separator) == header_line.count(f"{self.separator} ")
        has_quoting = self.options.get("quoting") != csv.QUOTE_NONE
        rows = []
        try:
            for row in split_rows(
                content, self.file, self.separator, skip_spaces=skip_spaces, has_quoting=has_quoting
            ):
                if row.width:
                    rows.append(row)
        except QuoteError as error:
            if self.is_whole:  # Otherwise the text may merely be cut off inside a quote.
                raise InputError(
                    f"{error}; fix its quotes, or set `quoting: 3` if all quotes belong to the texts"
                ) from None
        if not self.is_whole and len(rows) > 2:
            rows.pop()  # The last row may be cut off.
        if len(rows) < 2:
            raise InputError(f"{self.file} has {'only a header' if rows else 'no rows'}; export it again")
        return rows

    def titles_of(self, header: TableRow, rows: list[TableRow]) -> list[str]:
        """Return the title of each column, or raise an InputError if a row has more cells than the header."""
        titles = [title.strip() for title in header.cells]
        if all(row.width == len(titles) + 1 and row.cells[0].isdigit() for row in rows):
            return ["", *titles]  # R numbers the rows, in a first column that has no title.
        titles = titles[: max(header.width, *(row.width for row in rows))]
        if overlong_rows := find_overlong_rows(rows, len(header.cells), self.separator):
            row = overlong_rows[0]
            raise InputError(
                f"{self.file}:{row.line}: the row has {len(row.cells)} cells, but the header has "
                f"{len(header.cells)}; put a text that holds {self.separator!r} in quotes, or set `sep` if "
                "that is not the separator, or `skiprows` to the number of lines above the header"
            )
        return titles

    def clean_numbers(self, text_titles: Collection[str]) -> bool:
        """Turn decimal commas into points, and drop a last row of totals. Return True if nothing changed."""
        columns = self.columns
        if self.has_decimal_commas(text_titles):
            self.columns = [
                column if title in text_titles else with_decimal_points(column)
                for title, column in zip(self.titles, columns, strict=True)
            ]
        if ends_in_totals(self.columns):
            log.info(f"the last row of {self.file} holds the totals of the others, and is left out")
            self.columns = [column[:-1] for column in self.columns]
        return list(map(tuple, self.columns)) == columns

    def has_decimal_commas(self, text_titles: Collection[str]) -> bool:
        """Return whether the table's numbers have decimal commas, or raise an InputError if that is unclear.

        Spreadsheets separate cells by commas only where the decimal mark is a point.
        """
        if "decimal" in self.options or self.separator == ",":
            return self.options.get("decimal") == ","
        titled_columns = zip(self.titles, self.columns, strict=True)
        numbers = marked_numbers(column for title, column in titled_columns if title not in text_titles)
        mark = decimal_mark_of(numbers)
        if mark == ",":
            self.defaults.record("decimal", '","')
        # Whoever set `sep` has told pandas how to read the file, and pandas takes a point for the mark.
        elif (
            numbers and not mark and self.separator == ";" and not self.options.keys() & {"sep", "delimiter"}
        ):
            raise InputError(
                f"{self.file}: {numbers[0].strip()} may have decimals or thousands; "
                'set `decimal` to the mark that comes before decimals, "." or ","'
            )
        return mark == ","

    def has_only(self, rows: list[list[str]], content: str) -> bool:
        """Return whether the file's `content` has exactly these rows of cells, and nothing around them."""
        lines = io.StringIO(empty_first_lines(content, self.options.get("skiprows", 0)))
        raw_rows = csv.reader(lines, delimiter=self.separator, quoting=self.options.get("quoting", 0))
        raw_cells = [cells for cells in raw_rows if cells]
        return rows == (raw_cells if self.is_whole else raw_cells[: len(rows)])

    def text_titles(self) -> set[str]:
        """Return the titles of the columns that hold texts."""
        return {title for title, column in zip(self.titles, self.columns, strict=True) if is_text(column)}

    def respell_titles(self, titles: list[str]) -> None:
        """Spell each title as in another file's `titles`, if the two differ only in case or in spaces."""
        spellings = {normalize_title(title): title for title in titles}
        new_titles = [
            title if title in titles else spellings.get(normalize_title(title), title)
            for title in self.titles
        ]
        self.is_plain &= new_titles == self.titles
        self.titles = new_titles

    def as_plain_csv(self) -> str:
        """Return the table as the content of a CSV file with commas."""
        content = io.StringIO()
        csv.writer(content, lineterminator="\n").writerows([self.titles, *zip(*self.columns, strict=True)])
        return content.getvalue()


def empty_first_lines(content: str, count: int) -> str:
    """Return `content` with its first `count` lines left empty, so that the others keep their numbers."""
    return "\n" * count + "".join(content.split("\n", count)[count:])


def encoding_in(options: Mapping[str, Any]) -> str:
    """Return the codec for the `encoding` in the options of `load_dataset`, or raise an InputError."""
    try:
        return python_encoding(options.get("encoding") or "utf-8")
    except ValueError as error:
        raise InputError(f"`encoding`: {error}") from None


def are_known_options(options: Mapping[str, Any]) -> bool:
    """Return whether CsvTable obeys all of these options of `load_dataset`."""
    return all(
        key in CSV_OPTIONS and re.fullmatch(CSV_OPTIONS[key], repr(value)) for key, value in options.items()
    )
