"""Reading the rows of chat data from a file or a Hugging Face dataset, each with its place for messages."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.extras import require
from data.dataset_interface import length_if_known
from data.files.encodings import checking_file, python_encoding, read_text
from data.files.hub_csv import CsvTable
from data.files.hub_loading import load_files, numbered_values
from data.files.tables import normalize_title
from data.loading.hugging_face import refuse_several_splits

PlacedRow = tuple[str, Any]  # This is a place, such as "train.jsonl:12", and the row that is there.

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
OTHER_WAY = "`source` may also be a `datasets.load_dataset` with keys of its own"
MESSAGES_IN_CELL = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")


class Rows:
    """The rows of a source, which can be read more than once.

    Attributes:
        name: What messages call the source.
        count: The number of rows, or roughly that, once reading has begun and if it is known.
    """

    name: str
    count: int | None = None

    def __iter__(self) -> Iterator[PlacedRow]:
        raise NotImplementedError

    def digest(self) -> str:
        """Return a hash that changes whenever a row does."""
        raise NotImplementedError


class FileRows(Rows):
    """The rows of a JSON Lines, JSON, CSV or Parquet file."""

    def __init__(self, file: Path, encoding: str) -> None:
        self.file = file
        self.name = str(file)
        self.encoding = python_encoding(encoding)

    def digest(self) -> str:
        """Return a hash of the file's bytes, and of what decides how they are read."""
        with checking_file(self.file, float("inf")), self.file.open("rb") as stream:
            return f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {self.file.suffix} {self.encoding}"

    def __iter__(self) -> Iterator[PlacedRow]:
        suffix = self.file.suffix.lower()
        if suffix == ".parquet":
            return self.read_parquet()
        return self.read_csv() if suffix in CSV_SUFFIXES else self.read_json()

    def read_json(self) -> Iterator[PlacedRow]:
        """Yield the rows of JSON Lines, or of a JSON list."""
        content = read_text(self.file, self.encoding)
        self.count = content.count("\n") + (not content.endswith("\n"))
        for line, value in numbered_values(content, self.file):
            if isinstance(value, list):
                self.count = len(value)
                yield from numbered(f"{self.name}:{line}" if line > 1 else self.name, value)
            else:
                yield f"{self.name}:{line}", value

    def read_csv(self) -> Iterator[PlacedRow]:
        """Yield the rows of a table. A cell may hold a list of messages as JSON."""
        try:
            table = TextTable(self.file, {"encoding": self.encoding}, ())
        except InputError as error:
            raise InputError(f"{error}; {OTHER_WAY}") from None
        titles = [normalize_title(title) for title in table.titles]
        self.count = len(table.lines)
        for line, *cells in zip(table.lines, *table.columns, strict=False):
            place = f"{self.name}:{line}"
            yield place, {title: read_cell(cell, place) for title, cell in zip(titles, cells, strict=True)}

    def read_parquet(self) -> Iterator[PlacedRow]:
        """Yield the rows of a Parquet file."""
        require("datasets")  # It brings pyarrow.
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]

        try:
            with checking_file(self.file, float("inf")), parquet.ParquetFile(self.file) as table:
                self.count = table.metadata.num_rows
                rows = (row for batch in table.iter_batches(1000) for row in batch.to_pylist())
                yield from numbered(self.name, map(without_nulls, rows))
        except ArrowException as error:
            raise InputError(f"cannot read {self.name} as Parquet: {error}") from None


class DatasetRows(Rows):
    """The rows of a Hugging Face dataset, or of any other collection of dicts."""

    def __init__(self, dataset: Any, name: str) -> None:
        refuse_several_splits(dataset)
        self.dataset = list(dataset) if isinstance(dataset, Iterator) else dataset
        self.name = name
        self.count = length_if_known(dataset)

    def digest(self) -> str:
        """Return a hash of all the rows."""
        digest = hashlib.sha256()
        for row in self.dataset:
            digest.update(ascii(row).encode())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[PlacedRow]:
        return numbered(self.name, map(without_nulls, self.dataset))


class TextTable(CsvTable):
    """A table whose cells are all kept as they were typed."""

    def has_decimal_commas(self, text_titles: Collection[str]) -> bool:
        return False


def read_rows(source: Any, split: str | None = None, encoding: str = "utf-8") -> Rows:
    """Return the rows of a file, of a dataset's folder or name on the hub, or of a dataset that is built."""
    if not isinstance(source, str | os.PathLike):
        return DatasetRows(source[split] if split and isinstance(source, dict) else source, "the dataset")
    path = Path(source).expanduser()
    if path.suffix.lower() in (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet") and not path.is_dir():
        return FileRows(path, encoding)
    if path.is_file():
        raise InputError(
            f"{path} is no .jsonl, .json, .csv, .tsv or .parquet file; rename it, or {OTHER_WAY}"
        )
    return DatasetRows(load_dataset(str(path), split or "train"), str(source))


def load_dataset(name: str, split: str) -> Any:
    """Return a split of the dataset that is in the folder `name`, or has that name on the hub."""
    datasets = require("datasets")
    try:
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            return saved[split] if isinstance(saved, dict) else saved
        return load_files(datasets.load_dataset, name, split=split)
    except KeyError:
        raise InputError(f"{name} has no split `{split}`; set `split`") from None
    except (InputError, OSError, ValueError) as error:
        raise InputError(f"{name} is no file, and cannot be loaded as a dataset: {error}") from None


def numbered(name: str, rows: Iterable[Any]) -> Iterator[PlacedRow]:
    """Yield each row with a place such as "train.parquet, row 3"."""
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def read_cell(cell: str, place: str) -> Any:
    """Return the list of messages that a CSV cell holds as JSON, or else the cell's text."""
    if not MESSAGES_IN_CELL.match(cell):
        return cell
    with suppress(json.JSONDecodeError):
        return json.loads(cell)
    raise InputError(
        f"{place}: the messages {cell:.40}… are not valid JSON; write them with `json.dumps`, "
        "or save the table as JSON Lines"
    )


def without_nulls(value: Any) -> Any:
    """Return a value without the keys that hold None.

    Arrow gives each dict in a column the keys of all the others, so a tool call would otherwise show the
    arguments of every other tool.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
