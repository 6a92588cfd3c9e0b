"""YOLO's rows: a class, and then a box or an outline in fractions of the image's sides."""

import numpy as np

from data.detection.formats.regions import Region, collect_problems, numbered_lines, polygon_of, rectangle
from data.detection.formats.rows import Row


def read_yolo(text: str, source: object, problems: list[str]) -> list[Region]:
    regions = []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            regions.append(Region(outline_of(line), "", number))
    return regions


def outline_of(line: str) -> np.ndarray:
    row = Row(line.rstrip(",; \t"))
    if (values := row.fractions) is None:
        raise ValueError(
            "expected YOLO's class, and then 4 or more numbers from 0 to 1, as in the other rows"
        )
    if row.numbers < len(row.fields):
        raise ValueError("YOLO's rows hold only numbers, with spaces between them; remove the rest")
    if len(values) % 2:
        raise ValueError(
            "the last number may be a confidence or an angle; remove a confidence, "
            "and write a turned box as its four corners"
        )
    if len(values) > 4:
        return polygon_of(values)
    x, y, width, height = values
    return rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
