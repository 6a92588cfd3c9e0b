"""The rows of a list of line images: where the list starts, and how a plain row gives a name and a text."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from concern.errors import InputError
from data.files.images import IMAGE_SUFFIXES
from data.files.tables import (
    QUOTED_CELL,
    SEPARATORS,
    TEXT_TITLES,
    TableRow,
    count_title_rows,
    normalize_title,
)

ListFormat = Literal["rows", "quoted_rows", "csv", "json", "jsonl"]
Separator = Literal["tab", "comma", "semicolon", "bar", "space"]

SEPARATOR_CHARACTERS: dict[Separator, str] = {
    "tab": "\t",
    "comma": ",",
    "semicolon": ";",
    "bar": "|",
    "space": " ",
}
SEPARATOR_NAMES = {character: name for name, character in SEPARATOR_CHARACTERS.items()}
# These are the usual titles of the column of images. The first is labrig's own, and has priority.
IMAGE_TITLES = ("filename", "file_name", "img_path", "image", "path", "file")
IMAGE_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
IMAGE_NAME = re.compile(rf"(?:{IMAGE_SUFFIX})\b", re.IGNORECASE)
QUOTED_NAME = re.compile(rf'"[^"]*(?:{IMAGE_SUFFIX})"[{SEPARATORS}]', re.IGNORECASE)
IN_QUOTES = re.compile(r'\s*"(.*)"\s*')
# This many rows that bear a spreadsheet's mark, with no row against it, are not taken for a coincidence.
CONVINCING_ROWS = 3
INSPECTED_LINES = 1000  # The separator and the header are found from this many lines.


class Entry(NamedTuple):
    """One item of a label list: an image's name, its text, and its location in the file, for messages."""

    name: str
    text: str
    place: str


class PlainRows:
    """A list in which each row is an image's name, a separator, and then the text as it stands.

    Attributes:
        separator: The character that follows the names, or None if no row has a text.
        titles: The cells of the list's header, if it has one.
        entries: The name and the text of each row that has this form.
        problems: A message for each other row.
    """

    def __init__(self, content: str, file: Path, declared_separator: str | None) -> None:
        """Split the `content` of a file at the declared separator, or else at the one that its rows show."""
        self.file = file
        lines = non_empty_lines(content)
        first_lines = lines[:INSPECTED_LINES]
        self.separator = declared_separator or self.find_separator(first_lines)
        rows = [TableRow(number, re.split(f"[{SEPARATORS}]", line)) for number, line in first_lines]
        self.lines = lines[count_rows_above_list(rows) :]
        self.titles: list[str] = []
        if self.lines and not IMAGE_NAME.search(first_line := self.lines[0][1]):
            titles = re.findall(f'[^{SEPARATORS}"]+', first_line)
            titles = titles if len(titles) > 1 else first_line.split()
            if is_usual_header(titles):
                self.titles = titles
                del self.lines[0]
        self.entries: list[Entry] = []
        self.problems: list[str] = []
        # Lists that were joined may differ in their separators, so a row may use another separator.
        usual_pattern = row_pattern(self.separator)
        other_pattern = row_pattern(declared_separator)
        for number, line in self.lines:
            place = f"{file}:{number}"
            if match := usual_pattern.fullmatch(line) or other_pattern.fullmatch(line):
                self.entries.append(Entry(match["name"], match["text"], place))
            else:
                separator_name = SEPARATOR_NAMES.get(self.separator or "", "tab")
                self.problems.append(
                    f"{place}: a row is an image's name with its suffix, a {separator_name} and the text"
                )

    def find_separator(self, lines: list[tuple[int, str]]) -> str | None:
        """Return the separator that follows most names, or raise an InputError if that is unclear.

        In `a.png | x`, the bar may be the separator or the start of the text. The other rows show which.
        """
        pattern = row_pattern(None)
        matches = [match for _, line in lines if (match := pattern.fullmatch(line)) and match["separator"]]
        counts = Counter(match["separator"] for match in matches)
        if not counts:
            return None
        separator, count = counts.most_common(1)[0]
        if counts[" "] == count:
            return " "
        all_have_space = all(match.string[match.end("name")] == " " for match in matches)
        if counts[" "] and all_have_space and separator != "\t":
            raise InputError(
                f"{self.file}: in most rows a {SEPARATOR_NAMES[separator]} follows the name, but not in all; "
                "set `separator: space` if it starts those texts, or else correct the other rows"
            )
        return separator

    def infer_format(self) -> ListFormat:
        """Return whether these are `rows`, `quoted_rows` as ICDAR's lists have, or a spreadsheet's `csv`."""
        texts = [entry.text.strip() for entry in self.entries]
        if self.separator != " " and self.is_table(texts):
            return "csv"
        return "quoted_rows" if texts and all(map(IN_QUOTES.fullmatch, texts)) else "rows"

    def is_table(self, texts: list[str]) -> bool:
        """Return whether the header, the padding or the quotes show that a spreadsheet has saved the list."""
        has_other_columns = self.titles and (
            len(self.titles) > 2 or not columns_titled(self.titles[:1], IMAGE_TITLES)
        )
        if has_other_columns or (self.lines and QUOTED_NAME.match(self.lines[0][1])):
            return True
        if self.separator is None:
            return False
        if len(texts) >= CONVINCING_ROWS and all(text.endswith(self.separator) for text in texts):
            return True
        return self.has_spreadsheet_quotes(self.separator)

    def has_spreadsheet_quotes(self, separator: str) -> bool:
        """Return whether a spreadsheet added the texts' quotes, or raise an InputError if that is unclear.

        A spreadsheet quotes each text that holds the separator, and doubles the quotes inside a text. Excel
        also quotes each text that holds a comma, even between tabs.
        """
        quoted_entries, bare_texts = [], []
        for entry in self.entries:
            if quoted := QUOTED_CELL.fullmatch(entry.text.strip()):
                quoted_entries.append(entry._replace(text=quoted[1]))
            else:
                bare_texts.append(entry.text.strip())
        if not quoted_entries or any('"' in text or separator in text for text in bare_texts):
            return False
        quoted_texts = [entry.text for entry in quoted_entries]
        if any('\\"' in text for text in quoted_texts):  # ICDAR's lists escape a quote in this way.
            return False
        if any('""' in text for text in quoted_texts):
            return True
        if not bare_texts:
            return False
        if all(separator in text for text in quoted_texts):
            return True
        # Where the decimal mark is a comma, Excel quotes the texts with semicolons instead.
        if not any(
            all(mark in text for text in quoted_texts) and not any(mark in text for text in bare_texts)
            for mark in ",;"
        ):
            return False
        if len(quoted_texts) < CONVINCING_ROWS:
            raise InputError(
                f"{quoted_entries[0].place}: a spreadsheet may have added the quotes around this text; "
                "set `format: csv` if it did, or `format: rows` if they belong to the text"
            )
        return True


def row_pattern(separator: str | None) -> re.Pattern[str]:
    """Return the pattern of a row with this separator, or with any separator if that is None."""
    separator_pattern = re.escape(separator) if separator else f"[{SEPARATORS}]| "
    # Spaces may precede a separator. If the separator is itself a space, it is the first one after the name.
    spaces = "" if separator == " " else " *"
    return re.compile(
        rf"(?P<name>[^\t]*?(?:{IMAGE_SUFFIX}))(?:{spaces}(?P<separator>{separator_pattern})|$)(?P<text>.*)",
        re.IGNORECASE,
    )


def non_empty_lines(content: str) -> list[tuple[int, str]]:
    """Return `(line number, stripped line)` for each line that has more than separators and spaces."""
    lines = enumerate(content.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip(SEPARATORS + ' "\xa0')]


def count_rows_above_list(rows: list[TableRow]) -> int:
    """Return how many of the first `rows` are titles or comments, above a list's header or first image."""
    top_rows: list[TableRow] = []
    for row in rows:
        if any(map(IMAGE_NAME.search, row.cells)):
            break
        if is_usual_header(row.cells if row.width > 1 else row.cells[0].split()):
            return len(top_rows)
        top_rows.append(row)
    return min(count_title_rows(rows), len(top_rows))


def columns_titled(titles: list[str], wanted_titles: tuple[str, ...]) -> list[int]:
    """Return the index in `titles` of each of `wanted_titles` that is there, whatever its letter case."""
    present = [normalize_title(title) for title in titles]
    return [present.index(title) for title in map(normalize_title, wanted_titles) if title in present]


def is_usual_header(cells: list[str]) -> bool:
    """Return whether a row has one of the usual titles for an image's name, and one for its text."""
    return bool(columns_titled(cells, IMAGE_TITLES) and columns_titled(cells, TEXT_TITLES))
