"""Files that list images of lines, each with its text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from concern.errors import InputError
from data.files.encodings import read_text
from data.files.images import IMAGE_SUFFIXES

NAME_KEYS = ("filename", "file_name", "img_path", "image", "path", "file")
TEXT_KEYS = ("text", "label", "words", "transcription")
SEPARATORS = "\t,;|"
SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
ROW = re.compile(rf"(?P<name>[^\t]*?(?:{SUFFIX}))(?: *[{SEPARATORS}]| |$)(?P<text>.*)", re.IGNORECASE)
IN_QUOTES = re.compile(r'\s*"(.*)"\s*')


class Entry(NamedTuple):
    name: str
    text: str
    place: str


def read_list(file: Path, encoding: str, problems: list[str]) -> list[Entry]:
    """A row that cannot be read is added to `problems`."""
    readers = {".csv": read_table, ".tsv": read_table, ".json": read_json, ".jsonl": read_json_lines}
    read = readers.get(file.suffix.lower(), read_rows)
    return list(read(read_text(file, encoding), file, problems))


def numbered(content: str, file: Path) -> Iterator[tuple[str, str]]:
    """The rows that are not empty, each after its place."""
    for number, row in enumerate(content.split("\n"), 1):
        if row.strip(SEPARATORS + " "):
            yield f"{file}:{number}", row.strip()


def read_rows(content: str, file: Path, problems: list[str]) -> Iterator[Entry]:
    """The text is the rest of its row, as it stands."""
    entries = []
    for index, (place, row) in enumerate(numbered(content, file)):
        if found := ROW.fullmatch(row):
            entries.append(Entry(found["name"], found["text"], place))
        elif index or not named_columns(re.split(f"[{SEPARATORS} ]+", row)):
            problems.append(f"{place}: a row is an image's name with its suffix, a tab and the text")
    # ICDAR's lists put every text in quotes. Elsewhere, quotes belong to the text.
    are_quoted = all(IN_QUOTES.fullmatch(entry.text) for entry in entries)
    for name, text, place in entries:
        if are_quoted:
            text = re.sub(r'\\(["\\])', r"\1", text.strip()[1:-1])
        if "\t" in text.strip():
            problems.append(f"{place}: more than two columns; name the file .tsv, and give it a header")
        else:
            yield Entry(name, text, place)


def read_table(content: str, file: Path, problems: list[str]) -> Iterator[Entry]:
    """With quotes as spreadsheets write them. More than two columns need a header."""
    rows = table_rows(content, file)
    header = [cell for cell in rows[0][1] if cell.strip()] if rows else []
    if columns := named_columns(rows[0][1] if rows else []):
        width = rows[0][1].index(header[-1]) + 1
        rows = rows[1:]
    else:
        columns, width = (0, 1), 2
    for place, cells in rows:
        name, text = ((cells + [""] * width)[column] for column in columns)
        if Path(name.strip()).suffix.lower() not in IMAGE_SUFFIXES:
            problems.append(
                f"{place}: {name[:60]!r} is no image's name; a header, if any, is the first row and has "
                "the columns `filename` and `text`"
            )
        elif any(cell.strip() for cell in cells[width:]):
            problems.append(
                f"{place}: more than {width} columns; put the text in quotes, or name the file .txt if "
                "each text is the rest of its row"
            )
        else:
            yield Entry(name.strip(), text, place)


def table_rows(content: str, file: Path) -> list[tuple[str, list[str]]]:
    """The separator is the one that follows the first image's name, or else the first in the file."""
    found = re.search(rf'(?:{SUFFIX})"? *([{SEPARATORS}])', content, re.IGNORECASE)
    found = found or re.search(f"([{SEPARATORS}])", content)
    reader = csv.reader(
        io.StringIO(content), delimiter=found[1] if found else ",", skipinitialspace=True, strict=True
    )
    rows, advice = [], "mend its quotes, or name the file .txt if they belong to the text"
    start = 1
    try:
        for cells in reader:
            if any(re.search(rf"(?:{SUFFIX})[{SEPARATORS}]", cell.partition("\n")[2]) for cell in cells):
                raise InputError(f"{file}:{start}: a text in quotes runs on over other rows; {advice}")
            if any(cell.strip() for cell in cells):
                rows.append((f"{file}:{start}", cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}:{start}: {error}; {advice}") from None
    return rows


def named_columns(header: list[str]) -> tuple[int, int] | None:
    """Which hold the image's name and its text."""
    titles = [title.strip().lower().replace(" ", "_") for title in header]
    names, texts = ([titles.index(key) for key in keys if key in titles] for keys in (NAME_KEYS, TEXT_KEYS))
    return (names[0], texts[0]) if names and texts else None


def read_json_lines(content: str, file: Path, problems: list[str]) -> Iterator[Entry]:
    for place, row in numbered(content, file):
        try:
            yield entry_of(parsed(row, place), place)
        except InputError as error:
            problems.append(str(error))


def read_json(content: str, file: Path, problems: list[str]) -> Iterator[Entry]:
    """A list of objects, which MMOCR keeps under `data_list`, or docTR's one object from names to texts."""
    items = parsed(content, str(file))
    if isinstance(items, dict):
        items = items.get("data_list", [{"filename": name, "text": text} for name, text in items.items()])
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        try:
            yield entry_of(item, f"{file} (item {number})")
        except InputError as error:
            problems.append(str(error))


def parsed(content: str, place: str) -> Any:
    """Numbers stay as they were typed, since `1.50` is not the text `1.5`."""
    try:
        return json.loads(content, parse_int=str, parse_float=str)
    except ValueError as error:
        raise InputError(f"{place}: not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: nested too deeply to be a list of lines") from None


def entry_of(item: Any, place: str) -> Entry:
    match item:
        case {"img_path": str(name), "instances": [{"text": str(text)}]}:
            return Entry(name, text, place)
        case dict() if columns := named_columns(list(item)):
            name, text = (list(item.values())[column] for column in columns)
            if isinstance(name, str) and isinstance(text, str | None):
                return Entry(name, text or "", place)
    raise InputError(f"{place}: needs one `filename` and one `text`; labels of pages go in CroppedLines")
