"""Label files whose rows are `x1,y1,…,xn,yn,text`, where the text may hold commas and digits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import shapely

from concern.errors import InputError, raise_together

Points = int | Literal["any"] | None

LARGEST_FILE = 16 * 2**20
LARGEST_COORDINATE = 1e6
POLYGON_SHARE = 0.05  # with fewer long rows than this, they are as likely to be numbers in the text

NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
GROUPED_NUMBER = re.compile(r"\s*-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?([^,\d][^,]*)?", re.ASCII)
QUOTED = re.compile(r'"((?:[^"]|"")*,(?:[^"]|"")*)"')


@dataclass(frozen=True)
class Region:
    polygon: np.ndarray
    text: str


class Row:
    def __init__(self, line: str) -> None:
        self.fields = line.split(",")
        self.numbers = next(
            (index for index, field in enumerate(self.fields) if not NUMBER.fullmatch(field)),
            len(self.fields),
        )

    @property
    def long(self) -> bool:
        """More than a quadrilateral's numbers lead the row."""
        return self.numbers >= 10

    @property
    def ends_in_amount(self) -> bool:
        """It reads as a quadrilateral and then a number such as 12,500,000."""
        return bool(GROUPED_NUMBER.fullmatch(",".join(self.fields[8:])))

    def region(self, points: int) -> Region:
        if self.numbers < 2 * points or not points:
            raise ValueError(
                f"expected {2 * points or 'x1,y1,…'} coordinates between commas, but the row starts with "
                f"{self.numbers} numbers"
            )
        polygon = np.array([float(field) for field in self.fields[: 2 * points]]).reshape(-1, 2)
        if np.abs(polygon).max() > LARGEST_COORDINATE:
            raise ValueError(f"a coordinate is beyond {LARGEST_COORDINATE:.0f} pixels")
        text = ",".join(self.fields[2 * points :]).strip()
        if quoted := QUOTED.fullmatch(text):  # as a spreadsheet saves text with commas
            text = quoted[1].replace('""', '"')
        return Region(polygon, "###" if text.rstrip(", ") == "###" else text)


def read_labels(files: Sequence[Path], points: Points, encoding: str) -> Iterator[list[Region]]:
    """Yield the regions of each file, then raise one InputError for all the rows that could not be read.

    Unless `points` says, whether rows hold quadrilaterals or any polygons is judged from all the files.
    """
    problems: list[str] = []
    polygons = points == "any" or (points is None and holds_polygons(files, encoding))
    for file in files:
        regions = []
        try:
            lines = read_lines(file, encoding)
        except InputError as error:
            problems.append(str(error))
            continue
        for number, line in lines:
            row = Row(line)
            try:
                regions.append(row.region(count_points(row, points, polygons)))
            except ValueError as error:
                problems.append(f"{file}:{number}: {error}: {line[:100]!r}")
        yield regions
    raise_together("some labels cannot be read:", problems)


def read_lines(file: Path, encoding: str) -> list[tuple[int, str]]:
    """The lines that hold anything, with their numbers."""
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise InputError(f"{file} is larger than the limit of {LARGEST_FILE >> 20} MiB")
        text = file.read_text(encoding=encoding)
    except OSError as error:
        raise InputError(f"cannot read {file.absolute()}: {error.strerror}") from None
    except UnicodeError:
        name = encoding.removesuffix("-sig")
        raise InputError(f"{file} is not {name} text; set the dataset's `encoding`") from None
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.replace(",", "").strip()]


def holds_polygons(files: Sequence[Path], encoding: str) -> bool:
    rows = long_rows = 0
    for file in files:
        try:
            lines = read_lines(file, encoding)
        except InputError:
            continue  # the second reading reports it
        rows += len(lines)
        long_rows += sum(row.long and not row.ends_in_amount for row in (Row(line) for _, line in lines))
    return long_rows > POLYGON_SHARE * rows


def count_points(row: Row, points: Points, polygons: bool) -> int:
    if isinstance(points, int):
        return points
    if polygons:
        is_amount = points is None and row.long and row.ends_in_amount and not continues_outline(row)
        return 4 if is_amount else row.numbers // 2
    if row.long and not row.ends_in_amount:
        raise ValueError(
            "this is either a polygon or a quadrilateral whose text starts with numbers; "
            "set the dataset's `points` to `any` or `4`"
        )
    if 0 < row.numbers < 8:
        raise ValueError(
            f"expected 8 coordinates, found {row.numbers}; correct the row, or set the dataset's "
            "`points` to `any`"
        )
    return 4


def continues_outline(row: Row) -> bool:
    """Whether the numbers after the fourth point extend it to a plausible polygon."""
    if any(re.match(r"0\d", field) for field in row.fields[8 : row.numbers // 2 * 2]):
        return False  # nobody writes a coordinate as 007
    polygon = row.region(row.numbers // 2).polygon
    compact = np.ptp(polygon, axis=0).max() <= 2 * np.ptp(polygon[:4], axis=0).max()
    return bool(compact and shapely.Polygon(polygon).is_valid)
