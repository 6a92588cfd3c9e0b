"""Text files with a row for each region, above all `x1,y1,…,xn,yn,text`, whose text may hold commas."""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
import shapely

from data.detection.formats.regions import (
    IGNORED_TEXT,
    Region,
    collect_problems,
    numbered_lines,
    polygon_of,
    rectangle,
    turned,
)

Points = int | Literal["any"] | None

POLYGON_SHARE = 0.05  # below this share of long rows, their extra numbers are probably text, not points
OVERSHOOT = 0.5  # of a side: the corners of YOLO's turned boxes may lie outside the image
JUDGED_ROWS = 8

NUMBER = re.compile(r'\s*("?)[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\1\s*', re.ASCII)
SEPARATOR = re.compile(r'"?[-+.\d]+"?(?: *([,;\t])|( ))')  # whatever follows the first number
GROUPED_NUMBER = re.compile(r"\s*-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?([^,\d][^,]*)?", re.ASCII)
IGNORED = re.compile(r'(\w+, *)?"?#{3,}"?[,; ]*')  # also after MLT's script name, or CTW1500's four marks
TOTAL_TEXT = re.compile(r"x:\s*\[\[([^]]*)\]\],\s*y:\s*\[\[([^]]*)\]\]")
QUOTED_WORD = re.compile(r"""(['"])(.*)\1""")
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row:
    """One line of a label file, split into `fields`. `numbers` counts the numeric fields at its start."""

    def __init__(self, line: str) -> None:
        found = SEPARATOR.match(line)
        self.separator = (found[1] or found[2]) if found else ","
        self.fields = line.split(None if self.separator == " " else self.separator)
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
        return bool(GROUPED_NUMBER.fullmatch(self.separator.join(self.fields[8:])))

    @property
    def fractions(self) -> list[float] | None:
        """What follows the class, if this starts as YOLO's rows do."""
        if self.numbers < 5:
            return None
        kind, *values = (float(field.replace('"', "")) for field in self.fields[: self.numbers])
        are_fractions = any(values) and min(values) >= -OVERSHOOT and max(values) <= 1 + OVERSHOOT
        may_be_pixels = self.numbers < len(self.fields) and all(map(float.is_integer, values))
        return values if kind.is_integer() and are_fractions and not may_be_pixels else None

    def region(self, points: int, line: int = 0) -> Region:
        if self.numbers < 2 * points or not points:
            expected = 2 * points if points else "x1,y1,…"
            raise ValueError(
                f"expected {expected} coordinates, but the row starts with {self.numbers} numbers"
            )
        polygon = polygon_of([float(field.replace('"', "")) for field in self.fields[: 2 * points]])
        text = self.separator.join(self.fields[2 * points :]).strip()
        # A spreadsheet quotes text that holds the separator, or else every field.
        if (quoted := QUOTED.fullmatch(text)) and (self.separator in text or '"' in self.fields[0]):
            text = quoted[1].replace('""', '"')
        return Region(polygon, IGNORED_TEXT if IGNORED.fullmatch(text) else text, line)


def is_yolo(text: str) -> bool:
    """No file name tells it from rows in pixels. Half the rows decide, so a bad one gets its error."""
    rows = [Row(line) for _, line in numbered_lines(text)[:JUDGED_ROWS]]
    return bool(rows) and 2 * sum(row.fractions is not None for row in rows) >= len(rows)


def holds_polygons(texts: Iterable[str]) -> bool:
    """Whether rows hold any polygons, as opposed to quadrilaterals: a fact about a whole dataset."""
    rows = long_rows = 0
    for text in texts:
        lines = numbered_lines(text)
        rows += len(lines)
        long_rows += sum(row.long and not row.ends_in_amount for row in (Row(line) for _, line in lines))
    return long_rows > POLYGON_SHARE * rows


def read_rows(text: str, source: object, points: Points, polygons: bool, problems: list[str]) -> list[Region]:
    regions = []
    if text.lstrip().startswith("x:"):
        return read_total_text(text, source, problems)
    if not isinstance(points, int) and is_yolo(text):
        problems.append(f"{source}: YOLO's fractions need their image; name both in an experiment's dataset")
        return []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            row = Row(line)
            regions.append(row.region(count_points(row, points, polygons or points == "any"), number))
    return regions


def read_total_text(text: str, source: object, problems: list[str]) -> list[Region]:
    """Total-Text's own files: `x: [[…]], y: [[…]], ornt: […], transcriptions: […]`, which may wrap."""
    regions, number = [], 1
    for record in re.split(r"(?m)^(?=x:)", text):
        with collect_problems(problems, f"{source}:{number}", record.strip()):
            if found := TOTAL_TEXT.match(record):
                xs, ys = (part.replace(",", " ").split() for part in found.group(1, 2))
                if len(xs) != len(ys):
                    raise ValueError(f"{len(xs)} values of x, but {len(ys)} of y")
                words = QUOTED_WORD.search(record.partition("transcriptions:")[2])
                word = words[2] if words else ""
                polygon = polygon_of([*zip(xs, ys, strict=True)])
                regions.append(Region(polygon, IGNORED_TEXT if word == "#" else word, number))
            elif record.strip():
                raise ValueError("expected `x: [[…]], y: [[…]]`")
        number += record.count("\n")
    return regions


def read_td500(text: str, source: object, problems: list[str]) -> list[Region]:
    """MSRA-TD500's rows: `index difficult x y w h radians`, a rectangle turned about its centre."""
    regions = []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            if len(fields := line.split()) != 7:
                raise ValueError("expected `index difficult x y w h radians`")
            _, difficult, x, y, width, height, radians = polygon_of([*fields, 0]).ravel()[:7]
            corners = turned(rectangle(x, y, x + width, y + height), np.degrees(radians))
            regions.append(Region(corners, IGNORED_TEXT if difficult else "", number))
    return regions


def count_points(row: Row, points: Points, polygons: bool) -> int:
    if isinstance(points, int):
        return points
    if polygons:
        is_amount = points is None and row.long and row.ends_in_amount and not continues_outline(row)
        return 4 if is_amount else row.numbers // 2
    if row.long and not row.ends_in_amount:
        raise ValueError(
            "this is either a polygon or a quadrilateral whose text starts with numbers; "
            "set `points` to `any` or `4`"
        )
    if row.numbers in (4, 5):
        raise ValueError(
            "this looks like a box of two corners; write all four in pixels, or YOLO's from 0 to 1"
        )
    if not row.numbers:
        raise ValueError("expected 8 coordinates at the start of the row; remove any heading or comment")
    if row.numbers < 8:
        raise ValueError(
            f"expected 8 coordinates, found {row.numbers}; correct the row, or set `points` to `any`"
        )
    return 4


def may_be_text(region: Region) -> bool:
    """Whether its fifth and last point is far from the rest, as a text such as 12,50 would be."""
    return len(region.polygon) == 5 and not region.text and not is_compact(region.polygon)


def is_compact(polygon: np.ndarray) -> bool:
    return bool(np.ptp(polygon, axis=0).max() <= 2 * np.ptp(polygon[:4], axis=0).max())


def continues_outline(row: Row) -> bool:
    """Whether the numbers after the fourth point extend it to a plausible polygon."""
    if any(re.match(r"0\d", field) for field in row.fields[8 : row.numbers // 2 * 2]):
        return False  # nobody writes a coordinate as 007
    polygon = row.region(row.numbers // 2).polygon
    return bool(is_compact(polygon) and shapely.Polygon(polygon).is_valid)
