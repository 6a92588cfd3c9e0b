"""Reading the files that list images of lines, each with its text: plain rows, CSV, JSON and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from concern.errors import InputError, suggest
from data.files.defaults import DefaultChoices
from data.files.encodings import read_text
from data.files.images import IMAGE_SUFFIXES

ListFormat = Literal["rows", "quoted_rows", "csv", "json", "jsonl"]
Separator = Literal["tab", "comma", "semicolon", "bar", "space"]

FORMATS_BY_SUFFIX: dict[str, ListFormat] = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl"}
SEPARATOR_CHARACTERS: dict[Separator, str] = {
    "tab": "\t",
    "comma": ",",
    "semicolon": ";",
    "bar": "|",
    "space": " ",
}
SEPARATOR_NAMES = {character: name for name, character in SEPARATOR_CHARACTERS.items()}
SEPARATORS = "\t,;|"  # A space is not among these, since spaces may also surround one of them.
# These are the usual titles of the two columns. The first of each is labrig's own, and has priority over the
# rest.
IMAGE_TITLES = ("filename", "file_name", "img_path", "image", "path", "file")
TEXT_TITLES = ("text", "label", "words", "transcription")
IMAGE_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
IN_QUOTES = re.compile(r'\s*"(.*)"\s*')


class Entry(NamedTuple):
    """One item of a label list: an image's name, its text, and its location in the file, for messages."""

    name: str
    text: str
    place: str


class ListSettings(NamedTuple):
    """The keys of ListedLines that say how to read a list. A key that is None is inferred from the file."""

    format: ListFormat | None = None
    separator: Separator | None = None
    image_field: str | None = None
    text_field: str | None = None


def read_list(
    file: Path, encoding: str, problems: list[str], settings: ListSettings | None = None
) -> list[Entry]:
    """Return the entries of a file that lists images with their texts.

    A message is added to `problems` for each row that cannot be read. Any setting that is None is inferred
    from the file, and the choice is printed.
    """
    reader = ListReader(file, settings or ListSettings(), problems)
    try:
        return list(reader.read(read_text(file, encoding)))
    finally:
        reader.defaults.announce(file)  # A default that is wrong may be the cause of an error.


class ListReader:
    """Reads one file that lists images with their texts, and reports unreadable rows in `problems`."""

    def __init__(self, file: Path, settings: ListSettings, problems: list[str]) -> None:
        self.file = file
        self.settings = settings
        self.problems = problems
        self.defaults = DefaultChoices()

    def read(self, content: str) -> Iterator[Entry]:
        """Parse the file's `content` in the declared format, or else in the format its suffix implies."""
        list_format = self.settings.format or FORMATS_BY_SUFFIX.get(self.file.suffix.lower(), "rows")
        if list_format in ("rows", "quoted_rows"):
            self.refuse_keys(list_format, "image_field", "text_field")
            return self.read_rows(content)
        if self.settings.format is None:
            self.defaults.record("format", list_format)
        if list_format == "csv":
            return self.read_table(content)
        self.refuse_keys(list_format, "separator")
        return self.read_json(content) if list_format == "json" else self.read_json_lines(content)

    def refuse_keys(self, list_format: str, *keys: str) -> None:
        """Raise an InputError if the user gave any of these keys, which do not apply to `list_format`."""
        for key in keys:
            if getattr(self.settings, key):
                raise InputError(
                    f"{self.file} is read as `format: {list_format}`, in which `{key}` has no effect; "
                    "remove it, or set `format`"
                )

    def non_empty_rows(self, content: str) -> Iterator[tuple[str, str]]:
        """Yield `("file:line", stripped row)` for each row that has more than separators and spaces."""
        for number, row in enumerate(content.split("\n"), 1):
            if row.strip(SEPARATORS + " "):
                yield f"{self.file}:{number}", row.strip()

    def read_rows(self, content: str) -> Iterator[Entry]:
        """Yield the entries of plain rows, in which the text is the rest of the row after an image's name.

        ICDAR's lists put every text in quotes, while in other lists quotes belong to the text. So unless
        `format` is set, quotes are removed only if every text has them.
        """
        entries = self.split_rows(content)
        if self.settings.format:
            are_quoted = self.settings.format == "quoted_rows"
        else:
            are_quoted = bool(entries) and all(IN_QUOTES.fullmatch(entry.text) for entry in entries)
            self.defaults.record("format", "quoted_rows" if are_quoted else "rows")
        for name, text, place in entries:
            if are_quoted and (quoted := IN_QUOTES.fullmatch(text)):
                text = re.sub(r'\\(["\\])', r"\1", quoted[1])
            if "\t" in text.strip():
                self.problems.append(
                    f"{place}: more than two columns; name the file .tsv, and give it a header"
                )
            else:
                yield Entry(name, text, place)

    def split_rows(self, content: str) -> list[Entry]:
        """Split each plain-text row into an image's name and the text after it. A header is skipped."""
        declared = self.settings.separator
        separator_pattern = re.escape(SEPARATOR_CHARACTERS[declared]) if declared else f"[{SEPARATORS}]| "
        # Spaces may precede a separator. If the separator is itself a space, it is the first one after the
        # name.
        spaces = "" if declared == "space" else " *"
        row_pattern = re.compile(
            rf"(?P<name>[^\t]*?(?:{IMAGE_SUFFIX}))(?:{spaces}(?P<separator>{separator_pattern})|$)(?P<text>.*)",
            re.IGNORECASE,
        )
        entries = []
        for index, (place, row) in enumerate(self.non_empty_rows(content)):
            if match := row_pattern.fullmatch(row):
                entries.append(Entry(match["name"], match["text"], place))
                if match["separator"] and not declared:
                    self.defaults.record("separator", SEPARATOR_NAMES[match["separator"]])
            elif index > 0 or not is_usual_header(re.split(f"[{SEPARATORS} ]+", row)):
                self.problems.append(
                    f"{place}: a row is an image's name with its suffix, a {declared or 'tab'} and the text"
                )
        return entries

    def read_table(self, content: str) -> Iterator[Entry]:
        """Yield the entries of a CSV file. Without a header, it must have two columns: image and text."""
        rows = self.split_table(content)
        header_place, header = rows[0] if rows else (str(self.file), [])
        if columns := self.find_columns(header, header_place):
            column_count = max(index for index, title in enumerate(header) if title.strip()) + 1
            rows = rows[1:]
        else:
            columns = (0, 1)
            column_count = 2
        for place, cells in rows:
            padded_cells = cells + [""] * column_count
            name, text = (padded_cells[column] for column in columns)
            if Path(name.strip()).suffix.lower() not in IMAGE_SUFFIXES:
                self.problems.append(
                    f"{place}: {name[:60]!r} is no image's name; a header, if any, is the first row and has "
                    "the columns `filename` and `text`, or those that `image_field` and `text_field` name"
                )
            elif any(cell.strip() for cell in cells[column_count:]):
                self.problems.append(
                    f"{place}: more than {column_count} columns; put the text in quotes, or set "
                    "`format: rows` if each text is the rest of its row"
                )
            else:
                yield Entry(name.strip(), text, place)

    def split_table(self, content: str) -> list[tuple[str, list[str]]]:
        """Return `("file:line", cells)` for each non-empty row of a CSV file.

        Raise an InputError for a quote that is not closed, since it would swallow the rows that follow.
        """
        separator = self.settings.separator
        if separator is None:
            separator = detect_table_separator(content)
            self.defaults.record("separator", separator)
        reader = csv.reader(
            io.StringIO(content),
            delimiter=SEPARATOR_CHARACTERS[separator],
            skipinitialspace=True,
            strict=True,
        )
        row_start = re.compile(rf"(?:{IMAGE_SUFFIX})[{SEPARATORS}]")
        advice = "fix its quotes, or set `format: rows` if they belong to the text"
        rows = []
        place = f"{self.file}:1"
        try:
            for cells in reader:
                if any(row_start.search(cell.partition("\n")[2]) for cell in cells):
                    raise InputError(f"{place}: a text in quotes runs on over other rows; {advice}")
                if any(cell.strip() for cell in cells):
                    rows.append((place, cells))
                place = f"{self.file}:{reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(f"{place}: {error}; {advice}") from None
        return rows

    def find_columns(self, titles: list[str], place: str) -> tuple[int, int] | None:
        """Return the indices of the image and text columns in `titles`, or None if either is missing.

        `titles` is a CSV header or the keys of a JSON object, and `place` is its location for messages. Raise
        an InputError if a declared `image_field` or `text_field` is missing, or if several titles could be
        the text column and none of them is `text`.
        """
        image_field, text_field = self.settings.image_field, self.settings.text_field
        image_columns = columns_titled(titles, (image_field,) if image_field else IMAGE_TITLES)
        text_columns = columns_titled(titles, (text_field,) if text_field else TEXT_TITLES)
        if image_field and not image_columns:
            raise InputError(
                f"{place}: the `image_field` {image_field} is missing; {suggest(image_field, titles)}"
            )
        if text_field and not text_columns:
            raise InputError(
                f"{place}: the `text_field` {text_field} is missing; {suggest(text_field, titles)}"
            )
        if not (image_columns and text_columns):
            return None
        image_column, text_column = image_columns[0], text_columns[0]
        if len(text_columns) > 1 and normalize_title(titles[text_column]) != "text":
            candidates = " or ".join(f"`{titles[column]}`" for column in text_columns)
            raise InputError(f"{place}: the text may be {candidates}; name one as `text_field`")
        if not image_field:
            self.defaults.record("image_field", titles[image_column].strip())
        if not text_field:
            self.defaults.record("text_field", titles[text_column].strip())
        return image_column, text_column

    def read_json_lines(self, content: str) -> Iterator[Entry]:
        """Yield the entry in each row of JSON Lines."""
        for place, row in self.non_empty_rows(content):
            try:
                yield self.entry_from_json(parse_json(row, place), place)
            except InputError as error:
                self.problems.append(str(error))

    def read_json(self, content: str) -> Iterator[Entry]:
        """Yield the entries of a JSON file.

        It holds a list of objects, which MMOCR keeps under `data_list`, or docTR's single object that maps
        image names to texts.
        """
        document = parse_json(content, str(self.file))
        is_doctr = isinstance(document, dict) and "data_list" not in document
        if is_doctr:
            self.refuse_keys("json", "image_field", "text_field")
            items = list(document.items())
        else:
            items = document["data_list"] if isinstance(document, dict) else document
        for number, item in enumerate(items if isinstance(items, list) else [items], 1):
            place = f"{self.file} (item {number})"
            try:
                if is_doctr:
                    name, text = item
                    yield make_json_entry(name, text, place)
                else:
                    yield self.entry_from_json(item, place)
            except InputError as error:
                self.problems.append(str(error))

    def entry_from_json(self, item: Any, place: str) -> Entry:
        """Return the entry in one JSON object, or raise an InputError unless it has one name and one text."""
        text_key = self.settings.text_field or "text"
        match item:
            case {"instances": [dict() as instance], "img_path": path} if text_key in instance:
                item = {"img_path": path, **instance}  # MMOCR keeps a line's text in its only instance.
        name = text = None
        if isinstance(item, dict) and (columns := self.find_columns(list(item), place)):
            values = list(item.values())
            name, text = (values[column] for column in columns)
        return make_json_entry(name, text, place)


def make_json_entry(name: Any, text: Any, place: str) -> Entry:
    """Return an entry from two JSON values, or raise an InputError unless both are strings.

    A null `text` is allowed, and becomes the empty string. `place` is the location for messages.
    """
    if not (isinstance(name, str) and isinstance(text, str | None)):
        raise InputError(
            f"{place}: needs one `filename` and one `text`, or the keys that `image_field` and `text_field` "
            "name; labels of pages go in CroppedLines"
        )
    return Entry(name, text or "", place)


def detect_table_separator(content: str) -> Separator:
    """Return the name of a CSV file's separator, such as "tab".

    It is the separator that follows the first image name, or else the first separator in the file, or else a
    comma.
    """
    match = re.search(rf'(?:{IMAGE_SUFFIX})"? *([{SEPARATORS}])', content, re.IGNORECASE)
    match = match or re.search(f"([{SEPARATORS}])", content)
    return SEPARATOR_NAMES[match[1]] if match else "comma"


def normalize_title(title: str) -> str:
    """Return a column's title in lower case, with underscores for its inner spaces."""
    return title.strip().lower().replace(" ", "_")


def columns_titled(titles: list[str], wanted_titles: tuple[str, ...]) -> list[int]:
    """Return the index in `titles` of each of `wanted_titles` that is there, whatever its letter case."""
    present = [normalize_title(title) for title in titles]
    return [present.index(title) for title in map(normalize_title, wanted_titles) if title in present]


def is_usual_header(cells: list[str]) -> bool:
    """Return whether a row has one of the usual titles for an image's name, and one for its text."""
    return bool(columns_titled(cells, IMAGE_TITLES) and columns_titled(cells, TEXT_TITLES))


def parse_json(content: str, place: str) -> Any:
    """Parse a JSON string, or raise an InputError that starts with `place`.

    Numbers are kept as strings, exactly as they were typed, since the labels `1.50` and `1.5` differ.
    """
    try:
        return json.loads(content, parse_int=str, parse_float=str)
    except ValueError as error:
        raise InputError(f"{place}: not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: nested too deeply to be a list of lines") from None
