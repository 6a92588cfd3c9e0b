"""Label files with a row of text for each region.

The usual row is `x1,y1,…,xn,yn,text`, and its text may hold commas. Total-Text and MSRA-TD500 have rows of
other forms, which are read here too.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np

from data.detection.formats.regions import (
    IGNORED_TEXT,
    LabelledRegion,
    collect_problems,
    numbered_lines,
    polygon_of,
    rectangle,
    rotate_about_centre,
)
from data.detection.formats.row_tables import table_lines
from data.files.table_columns import UNCLEAR_NUMBER
from data.files.tables import QUOTED_CELL

# This is the `points` key: the number of points in every row, any number, or None to infer it from the rows.
Points = int | Literal["any"] | None

# If no more than this fraction of the rows have extra numbers, those numbers are probably text, not points.
POLYGON_FRACTION = 0.05
# At least this fraction of the rows with extra numbers must have six points or more. A fifth point alone may
# be a text such as 12,50.
SIX_POINT_FRACTION = 0.1
YOLO_OVERSHOOT = 0.5  # The corners of YOLO's rotated boxes may lie this fraction of a side outside the image.
YOLO_INSPECTED_ROWS = 8

# A comma in a field is a decimal comma, unless quotes show that the field is a text such as "12,50".
NUMBER = re.compile(r'\s*(?:("?)[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\1|[-+]?\d+,\d+)\s*', re.ASCII)
# A row's separator is whatever follows its first number.
SEPARATOR = re.compile(r'"?[-+.\d]+"?(?: *([,;\t])|( ))')
# A first number with a decimal comma is followed by a semicolon or a tab, and then by another number.
DECIMAL_COMMA_START = re.compile(r"-?\d+,\d+ *([;\t]) *-?\d")
GROUPED_NUMBER = re.compile(r"\s*-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?([^,\d][^,]*)?", re.ASCII)
# Datasets write ### in quotes, after another field such as MLT's script, or after CTW1500's four marks.
IGNORE_MARK = re.compile(r'(\w+, *)?"?#{3,}"?[,; ]*')
TOTAL_TEXT = re.compile(r"x:\s*\[\[([^]]*)\]\],\s*y:\s*\[\[([^]]*)\]\]")
QUOTED_WORD = re.compile(r"""(['"])(.*)\1""")


class Row:
    """One line of a label file, split into `fields`. `number_count` counts the leading numeric fields."""

    def __init__(self, line: str) -> None:
        """Split a label file's line at its separator, and count how many of its first fields are numbers."""
        match = DECIMAL_COMMA_START.match(line) or SEPARATOR.match(line)
        self.separator = (match[1] or match[2]) if match else ","
        self.fields = line.split(None if self.separator == " " else self.separator)
        self.number_count = len(self.fields)
        for index, field in enumerate(self.fields):
            # Between spaces, the words of a text are fields too, so 12,50 is a number only among the first.
            is_amount = self.separator == " " and index >= 8 and "," in field and "," not in self.fields[1]
            if is_amount or not NUMBER.fullmatch(field):
                self.number_count = index
                break

    @property
    def has_extra_numbers(self) -> bool:
        """Whether the row starts with enough numbers for more than four points."""
        return self.number_count >= 10

    @property
    def ends_in_amount(self) -> bool:
        """Whether the rest of the row, after four points, is one number with thousands separators.

        An example is the text 12,500,000, which could be mistaken for more coordinates.
        """
        return bool(GROUPED_NUMBER.fullmatch(self.separator.join(self.fields[8:])))

    @property
    def ends_in_cents(self) -> bool:
        """Whether the numbers after four points are a price such as 12,00, as no coordinate is 00 or 05."""
        has_zero = [bool(re.fullmatch(r"0\d", field.strip())) for field in self.fields[:10]]
        return self.number_count == 10 and has_zero[9] and not any(has_zero[:8])

    def parse_numbers(self, count: int) -> list[float]:
        """Return the first `count` fields as floats, without any quotes that a spreadsheet has added."""
        return [float(field.replace('"', "").replace(",", ".")) for field in self.fields[:count]]

    def refuse_unclear_commas(self, points: Points) -> None:
        """Raise a ValueError if the commas in the row's first numbers may be no decimal commas.

        They may also separate thousands, or the x and y of a point. `points` is the user's key.
        """
        fields = self.fields[: min(self.number_count, 8)]
        numbers = [field for field in fields if "," in field]
        if not numbers:
            return
        may_be_thousands = self.separator != ";" and all(map(UNCLEAR_NUMBER.fullmatch, numbers))
        if may_be_thousands or any("." in field for field in fields):
            raise ValueError(
                "a comma or a point may separate thousands here; write the numbers without those"
            )
        if points is None and len(numbers) == len(fields):
            raise ValueError(
                "each comma may come before decimals or between x and y; set `points` if these are decimal "
                "commas, or else put one kind of separator between all numbers"
            )

    def yolo_fractions(self) -> list[float] | None:
        """Return the row's relative coordinates if it looks like a YOLO row, and otherwise None.

        A YOLO row starts with an integer class, followed by four or more fractions of the image's size.
        """
        if self.number_count < 5:
            return None
        class_number, *values = self.parse_numbers(self.number_count)
        are_fractions = any(values) and min(values) >= -YOLO_OVERSHOOT and max(values) <= 1 + YOLO_OVERSHOOT
        has_text = self.number_count < len(self.fields)
        may_be_pixels = has_text and all(map(float.is_integer, values))
        if class_number.is_integer() and are_fractions and not may_be_pixels:
            return values
        return None

    def region(self, points: int, line: int = 0) -> LabelledRegion:
        """Return the row as a region: the first `points` coordinate pairs, and the rest as its text.

        `line` is the row's number in its file. Raise a ValueError if the row has too few numbers.
        """
        if self.number_count < 2 * points or not points:
            expected = 2 * points if points else "x1,y1,…"
            raise ValueError(
                f"expected {expected} coordinates, but the row starts with {self.number_count} numbers"
            )
        polygon = polygon_of(self.parse_numbers(2 * points))
        text = self.separator.join(self.fields[2 * points :]).strip()
        if (quoted := QUOTED_CELL.fullmatch(text)) and self.would_be_quoted(quoted[1]):
            text = quoted[1].replace('""', '"')
        return LabelledRegion(polygon, text, line)

    def would_be_quoted(self, text: str) -> bool:
        """Return whether a spreadsheet would have put this row's `text` in quotes. Other quotes are text.

        It quotes either every field, or those that hold the separator, a quote or a line break. Between
        tabs, Excel also quotes a field that holds a comma.
        """
        marks = '"\n' + ("\t," if self.separator == "\t" else self.separator)
        return '"' in self.fields[0] or any(mark in text for mark in marks)


def is_yolo(text: str) -> bool:
    """Return whether a label file's text looks like YOLO's relative coordinates, rather than pixels.

    The file name does not distinguish the two formats. It is enough if half of the first few rows look like
    YOLO's, so that a YOLO file with a bad row still gets YOLO's error message.
    """
    rows = [Row(line) for _, line in table_lines(text)[:YOLO_INSPECTED_ROWS]]
    yolo_rows = sum(row.yolo_fractions() is not None for row in rows)
    return bool(rows) and 2 * yolo_rows >= len(rows)


def is_total_text(text: str) -> bool:
    """Return whether a label file's text starts as those of the Total-Text benchmark do."""
    return text.lstrip().startswith("x:")


def holds_polygons(texts: Iterable[str]) -> bool:
    """Return whether a dataset has polygons of more than four points, given the text of each label file.

    One row cannot show this, since the numbers after its fourth point may be the start of its text. So the
    answer is yes if more than POLYGON_FRACTION of all rows have such extra numbers. The exception is when
    nearly all of those rows have just a fifth point, which could equally be a text such as 12,50.
    """
    row_count = 0
    long_row_count = 0
    six_point_row_count = 0
    for text in texts:
        for _, line in table_lines(text):
            row = Row(line)
            row_count += 1
            if row.has_extra_numbers and not row.ends_in_amount:
                long_row_count += 1
                six_point_row_count += row.number_count >= 12
    has_many_long_rows = long_row_count > POLYGON_FRACTION * row_count
    return has_many_long_rows and six_point_row_count >= SIX_POINT_FRACTION * long_row_count


def read_rows(
    text: str, source: object, points: Points, polygons: bool, problems: list[str]
) -> list[LabelledRegion]:
    """Return the regions in a ground-truth or result file, for scoring without the image.

    The file holds coordinate rows or Total-Text's records. YOLO's rows are reported in `problems`, since
    their relative coordinates need the size of the image. The arguments are those of `read_coordinate_rows`.
    """
    if is_total_text(text):
        return read_total_text(text, source, problems)
    if not isinstance(points, int) and is_yolo(text):
        problems.append(f"{source}: YOLO's fractions need their image; name both in an experiment's dataset")
        return []
    regions = read_coordinate_rows(text, source, points, polygons, problems)
    return [as_ignored(region) if has_other_ignore_mark(region) else region for region in regions]


def read_coordinate_rows(
    text: str, source: object, points: Points, polygons: bool, problems: list[str]
) -> list[LabelledRegion]:
    """Return a region for each row `x1,y1,…,xn,yn,text` of a label file.

    Args:
        text: The content of the file.
        source: The name of the file, for messages.
        points: The number of points in every row, "any", or None if the user did not say.
        polygons: Whether the dataset as a whole has polygons, which matters only if `points` is None.
        problems: The list to which a message is added for each row that cannot be read.
    """
    regions = []
    for number, line in table_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            row = Row(line)
            row.refuse_unclear_commas(points)
            regions.append(row.region(count_points(row, points, polygons), number))
    return regions


def has_other_ignore_mark(region: LabelledRegion) -> bool:
    """Return whether a row's text is a variant of ###, such as `Latin,###` or `#######`."""
    return region.text != IGNORED_TEXT and bool(IGNORE_MARK.fullmatch(region.text))


def as_ignored(region: LabelledRegion) -> LabelledRegion:
    """Return a copy of the region with the text ###, so that training and scoring ignore it."""
    return replace(region, text=IGNORED_TEXT)


def read_total_text(text: str, source: object, problems: list[str]) -> list[LabelledRegion]:
    """Return the regions in a file of Total-Text's records, and add any bad record to `problems`.

    A record is `x: [[…]], y: [[…]], ornt: […], transcriptions: […]`, and may run over several lines. The
    transcription `#` marks a region to ignore.
    """
    regions = []
    line_number = 1
    for record in re.split(r"(?m)^(?=x:)", text):
        with collect_problems(problems, f"{source}:{line_number}", record.strip()):
            if match := TOTAL_TEXT.match(record):
                xs, ys = (numbers.replace(",", " ").split() for numbers in match.group(1, 2))
                if len(xs) != len(ys):
                    raise ValueError(f"{len(xs)} values of x, but {len(ys)} of y")
                quoted_word = QUOTED_WORD.search(record.partition("transcriptions:")[2])
                word = quoted_word[2] if quoted_word else ""
                polygon = polygon_of([*zip(xs, ys, strict=True)])
                regions.append(LabelledRegion(polygon, IGNORED_TEXT if word == "#" else word, line_number))
            elif record.strip():
                raise ValueError("expected `x: [[…]], y: [[…]]`")
        line_number += record.count("\n")
    return regions


def read_td500(text: str, source: object, problems: list[str]) -> list[LabelledRegion]:
    """Return the regions in a file of MSRA-TD500's rows, and add any bad row to `problems`.

    A row is `index difficult x y w h radians`: a rectangle that is rotated about its centre. It has no text.
    """
    regions = []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            fields = line.split()
            if len(fields) != 7:
                raise ValueError("expected `index difficult x y w h radians`")
            # `polygon_of` checks that these are finite numbers. It takes pairs, so a zero is added.
            _, is_difficult, x, y, width, height, radians, _ = polygon_of([*fields, 0]).ravel()
            corners = rotate_about_centre(rectangle(x, y, x + width, y + height), np.degrees(radians))
            regions.append(LabelledRegion(corners, IGNORED_TEXT if is_difficult else "", number))
    return regions


def count_points(row: Row, points: Points, dataset_has_polygons: bool) -> int:
    """Return how many points a row has before its text, or raise a ValueError if that is unclear.

    `points` is what the user declared: a number, "any" or None. With None, a row has four points, unless the
    dataset as a whole has polygons.
    """
    if isinstance(points, int):
        return points
    if points == "any":
        return row.number_count // 2
    if dataset_has_polygons:
        text_is_amount = row.has_extra_numbers and row.ends_in_amount and not continues_outline(row)
        return 4 if text_is_amount or row.ends_in_cents else row.number_count // 2
    if row.has_extra_numbers and not (row.ends_in_amount or row.ends_in_cents):
        raise ValueError(
            "this is either a polygon or a quadrilateral whose text starts with numbers; "
            "set `points` to `any` or `4`"
        )
    if row.number_count in (4, 5):
        raise ValueError(
            "this looks like a box of two corners; write all four in pixels, or YOLO's from 0 to 1"
        )
    if not row.number_count:
        raise ValueError("expected 8 coordinates at the start of the row; remove any heading or comment")
    if row.number_count < 8:
        raise ValueError(
            f"expected 8 coordinates, found {row.number_count}; write each as a plain number such as 1200.5, "
            "or set `points` to `any`"
        )
    return 4


def has_stray_fifth_point(region: LabelledRegion) -> bool:
    """Return whether a region has a fifth point far from the first four.

    That suggests a quadrilateral whose text, such as 12,50 or 12,50,EUR, was misread as a point.
    """
    return len(region.polygon) == 5 and not is_compact(region.polygon)


def is_compact(polygon: np.ndarray) -> bool:
    """Return whether a polygon's bounding box is at most twice as long as that of its first four points.

    If it is longer, the later points are probably numbers from the row's text, and not coordinates.
    """
    return bool(np.ptp(polygon, axis=0).max() <= 2 * np.ptp(polygon[:4], axis=0).max())


def continues_outline(row: Row) -> bool:
    """Return whether the numbers after a row's fourth point extend it to a plausible polygon."""
    import shapely  # Prediction imports this module to write rows, and should not wait for this import.

    if any(re.match(r"0\d", field) for field in row.fields[8 : row.number_count // 2 * 2]):
        return False  # Nobody writes a coordinate as 007.
    polygon = row.region(row.number_count // 2).polygon
    return bool(is_compact(polygon) and shapely.Polygon(polygon).is_valid)
