"""Reading the files that list images of lines, each with its text: plain rows, CSV, JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from concern.errors import InputError, suggest
from data.files.defaults import DefaultChoices
from data.files.encodings import read_text
from data.files.images import IMAGE_SUFFIXES
from data.files.tables import (
    SEPARATORS,
    TEXT_TITLES,
    QuoteError,
    TableRow,
    find_layout,
    find_overlong_rows,
    normalize_title,
    split_rows,
    take_separator_line,
)
from data.recognition.list_rows import (
    IMAGE_SUFFIX,
    IMAGE_TITLES,
    IN_QUOTES,
    SEPARATOR_CHARACTERS,
    SEPARATOR_NAMES,
    Entry,
    ListFormat,
    PlainRows,
    Separator,
    columns_titled,
    count_rows_above_list,
    non_empty_lines,
)

FORMATS_BY_SUFFIX: dict[str, ListFormat] = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl"}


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
        self.separator = SEPARATOR_CHARACTERS[settings.separator] if settings.separator else None

    def read(self, content: str) -> Iterator[Entry]:
        """Parse the file's `content` in the declared format, or else in the format its suffix implies."""
        if not content.strip():
            raise InputError(f"{self.file} is empty; list each image with its text")
        stated_separator, content = take_separator_line(content)
        self.separator = self.separator or stated_separator
        list_format = self.settings.format or FORMATS_BY_SUFFIX.get(self.file.suffix.lower(), "rows")
        if list_format in ("rows", "quoted_rows"):
            return self.read_rows(content)
        if self.settings.format is None:
            self.defaults.record("format", list_format)
        if list_format == "csv":
            return self.read_table(content)
        self.refuse_keys(list_format, "separator")
        # A file that is named .jsonl may still hold one list.
        is_document = list_format == "json" or content.lstrip().startswith("[")
        return self.read_json(content) if is_document else self.read_json_lines(content)

    def refuse_keys(self, list_format: str, *keys: str) -> None:
        """Raise an InputError if the user gave any of these keys, which do not apply to `list_format`."""
        for key in keys:
            if getattr(self.settings, key):
                raise InputError(
                    f"{self.file} is read as `format: {list_format}`, in which `{key}` has no effect; "
                    "remove it, or set `format`"
                )

    def read_rows(self, content: str) -> Iterator[Entry]:
        """Yield the entries of plain rows, in which the text is the rest of the row after an image's name.

        Unless `format` is set, the rows show whether their quotes belong to the texts, and whether they are
        really a table that a spreadsheet has saved.
        """
        rows = PlainRows(content, self.file, self.separator)
        list_format = self.settings.format or rows.infer_format()
        if list_format == "csv":
            self.defaults.record("format", list_format)
            yield from self.read_table(content)
            return
        self.refuse_keys(list_format, "image_field", "text_field")
        if rows.separator and not self.settings.separator:
            self.defaults.record("separator", SEPARATOR_NAMES[rows.separator])
        if not self.settings.format:
            self.defaults.record("format", list_format)
        self.problems += rows.problems
        for name, text, place in rows.entries:
            if list_format == "quoted_rows" and (quoted := IN_QUOTES.fullmatch(text)):
                text = re.sub(r'\\(["\\])', r"\1", quoted[1])
            if "\t" in text.strip():
                self.problems.append(
                    f"{place}: more than two columns; name the file .tsv, and give it a header"
                )
            else:
                yield Entry(name, text, place)

    def read_table(self, content: str) -> Iterator[Entry]:
        """Yield the entries of a CSV file. Without a header, it must have two columns: image and text."""
        separator = self.separator or detect_table_separator(content)
        if not self.settings.separator:
            self.defaults.record("separator", SEPARATOR_NAMES.get(separator, separator))
        rows = self.split_table(content, separator)
        columns, column_count = (0, 1), 2
        if rows and (titled_columns := self.find_columns(rows[0].cells, f"{self.file}:{rows[0].line}")):
            columns, column_count = titled_columns, rows.pop(0).width
        elif all(list(map(is_image_name, row.cells[:2])) == [False, True] for row in rows):
            columns = (1, 0)
        overlong_lines = {row.line for row in find_overlong_rows(rows, column_count, separator)}
        for line, cells in rows:
            place = f"{self.file}:{line}"
            padded_cells = cells + [""] * column_count
            name, text = (padded_cells[column] for column in columns)
            if not is_image_name(name):
                self.problems.append(
                    f"{place}: {name[:60]!r} is no image's name; a header, if any, has "
                    "the columns `filename` and `text`, or those that `image_field` and `text_field` name"
                )
            elif line in overlong_lines:
                self.problems.append(
                    f"{place}: more than {column_count} columns; put the text in quotes, or set "
                    "`format: rows` if each text is the rest of its row"
                )
            else:
                yield Entry(name.strip(), text, place)

    def split_table(self, content: str, separator: str) -> list[TableRow]:
        """Return the non-empty rows of a CSV file, from its header or else from its first image.

        Raise an InputError for a quote that is not closed, since it would swallow the rows that follow.
        """
        row_start = re.compile(rf"(?:{IMAGE_SUFFIX})[{SEPARATORS}]")
        rows = []
        try:
            for row in split_rows(content, self.file, separator):
                if any(row_start.search(cell.partition("\n")[2]) for cell in row.cells):
                    raise QuoteError(f"{self.file}:{row.line}: a text in quotes runs on over other rows")
                if row.width:
                    rows.append(row)
        except QuoteError as error:
            advice = "fix its quotes, or set `format: rows` if they belong to the text"
            raise InputError(f"{error}; {advice}") from None
        return rows[count_rows_above_list(rows) :]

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
        for line, row in non_empty_lines(content):
            place = f"{self.file}:{line}"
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


def is_image_name(cell: str) -> bool:
    """Return whether a cell ends in the suffix of an image file."""
    return Path(cell.strip()).suffix.lower() in IMAGE_SUFFIXES


def detect_table_separator(content: str) -> str:
    """Return the separator of a CSV file that lists images.

    It is the separator that follows the first image name. If the names end their rows, it is the one that
    fits the table best.
    """
    match = re.search(rf'(?:{IMAGE_SUFFIX})"? *([{SEPARATORS}])', content, re.IGNORECASE)
    return match[1] if match else find_layout(content)[0]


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
