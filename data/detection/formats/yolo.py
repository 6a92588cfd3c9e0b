"""YOLO's rows: a class, and then a box or an outline in fractions of the image's sides."""

import numpy as np

from data.detection.formats.regions import Region, collect_problems, numbered_lines, polygon_of, rectangle
from data.detection.formats.rows import Row

OVERSHOOT = 0.5  # the corners of a turned box may lie outside the image
JUDGED_ROWS = 20


def is_yolo(text: str) -> bool:
    """No file name tells it from rows in pixels. Half the rows decide, so a bad one gets its error."""
    rows = numbered_lines(text)[:JUDGED_ROWS]
    return bool(rows) and 2 * sum(fractions_in(line) is not None for _, line in rows) >= len(rows)


def fractions_in(line: str) -> list[float] | None:
    row = Row(line)
    if row.numbers < 5 or any(field.strip() for field in row.fields[row.numbers :]):
        return None
    kind, *values = (float(field.replace('"', "")) for field in row.fields[: row.numbers])
    are_fractions = any(values) and min(values) >= -OVERSHOOT and max(values) <= 1 + OVERSHOOT
    return values if kind.is_integer() and are_fractions else None


def read_yolo(text: str, source: object, problems: list[str]) -> list[Region]:
    regions = []
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            regions.append(Region(outline_of(line), "", number))
    return regions


def outline_of(line: str) -> np.ndarray:
    if (values := fractions_in(line)) is None:
        raise ValueError(
            "expected YOLO's class, and then 4 or more numbers from 0 to 1, as in the other rows"
        )
    if len(values) % 2:
        raise ValueError(
            "the last number may be a confidence or an angle; remove a confidence, "
            "and write a turned box as its four corners"
        )
    if len(values) > 4:
        return polygon_of(values)
    x, y, width, height = values
    return rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
