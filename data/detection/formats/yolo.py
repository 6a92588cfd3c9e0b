"""YOLO's rows: a class, and then a box or an outline in fractions of the image's sides."""

import numpy as np

from data.detection.formats.regions import (
    LabelledRegion,
    collect_problems,
    numbered_lines,
    polygon_of,
    rectangle,
)
from data.detection.formats.rows import Row


def read_yolo(text: str, source: object, problems: list[str]) -> list[LabelledRegion]:
    """Return a region without text for each row of a YOLO file, and add any bad row to `problems`."""
    regions = []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            regions.append(LabelledRegion(parse_yolo_row(line), "", number))
    return regions


def parse_yolo_row(line: str) -> np.ndarray:
    """Return the outline in one YOLO row, in fractions of the image, or raise a ValueError.

    After the class, four numbers are a box's centre, width and height. More are the points of an outline.
    """
    row = Row(line.rstrip(",; \t"))
    fractions = row.yolo_fractions()
    if fractions is None:
        raise ValueError(
            "expected YOLO's class, and then 4 or more numbers from 0 to 1, as in the other rows"
        )
    if row.number_count < len(row.fields):
        raise ValueError("YOLO's rows hold only numbers, with spaces between them; remove the rest")
    if len(fractions) % 2:
        raise ValueError(
            "the last number may be a confidence or an angle; remove a confidence, "
            "and write a turned box as its four corners"
        )
    if len(fractions) > 4:
        return polygon_of(fractions)
    x, y, width, height = fractions
    return rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
