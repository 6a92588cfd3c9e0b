"""What every label format is read into."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from concern.errors import InputError
from concern.imaging.geometry import rotation, transform

IGNORED_TEXT = "###"
LARGEST_FILE = 16 * 2**20  # bytes, for one image's label file
LARGEST_ANNOTATIONS = 2**31  # bytes, for a file of a whole dataset's labels
LARGEST_COORDINATE = 1e6


Size = tuple[int, int] | None  # the width and height that the labels say the image has
# Whose format it is, which tells how photos were shown.
Tool = Literal["LabelMe", "PaddleOCR", "TD500", "CVAT", "VOC"] | None


@dataclass(frozen=True)
class Region:
    polygon: np.ndarray
    text: str
    line: int = 0  # in the label file; 0 if the format has no lines


@dataclass(frozen=True)
class LabelledImage:
    image: Path
    source: Path  # the label file
    regions: list[Region]
    size: Size = None
    tool: Tool = None
    relative: bool = False  # whether the regions are in fractions of the image's width and height

    def in_pixels(self, width: int, height: int) -> "LabelledImage":
        if not self.relative:
            return self
        regions = [replace(one, polygon=one.polygon * (width, height)) for one in self.regions]
        return replace(self, regions=regions, relative=False)

    def fits(self, width: int, height: int) -> bool:
        """Whether the image has the size that the labels state. Fractions need only its proportions."""
        if self.size and self.relative:
            return math.isclose(self.size[0] * height, self.size[1] * width, rel_tol=0.02)
        return self.size in (None, (width, height))


def polygon_of(numbers: Any) -> np.ndarray:
    polygon = np.array(numbers, dtype=np.float64)
    if not polygon.size or polygon.size % 2:
        raise ValueError(f"expected pairs of coordinates, found {polygon.size} numbers")
    if not np.abs(polygon).max() <= LARGEST_COORDINATE:
        raise ValueError(f"a coordinate is not a number within {LARGEST_COORDINATE:.0f} pixels")
    return polygon.reshape(-1, 2)


def rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return polygon_of([left, top, right, top, right, bottom, left, bottom])


def turned(polygon: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise about its centre."""
    centre = polygon.mean(axis=0)
    return polygon_of(transform(polygon - centre, rotation(degrees)) + centre) if degrees else polygon


def read_text(file: Path, encoding: str, largest: int = LARGEST_FILE) -> str:
    try:
        with opening(file, largest):
            return file.read_text(encoding=encoding)
    except UnicodeError:
        raise InputError(
            f"{file} is not {encoding.removesuffix('-sig')} text; set `encoding`, say to utf-16"
        ) from None


def read_bytes(file: Path, largest: int) -> bytes:
    with opening(file, largest):
        return file.read_bytes()


@contextmanager
def opening(file: Path, largest: int) -> Iterator[None]:
    try:
        if file.stat().st_size > largest:
            raise InputError(f"{file} is larger than the limit of {largest >> 20} MiB")
        yield
    except OSError as error:
        raise InputError(f"cannot read {file.absolute()}: {error.strerror}") from None


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold anything, with their numbers."""
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip(",; \t\xa0\r\f\v")]


@contextmanager
def collect_problems(problems: list[str], place: object, shown: str = "") -> Iterator[None]:
    """Turn whatever a malformed record causes into a problem at `place`."""
    quote = f": {shown[:100]!r}" if shown else ""
    try:
        yield
    except InputError as error:
        problems.append(str(error))
    except json.JSONDecodeError as error:
        problems.append(f"{place}: not valid JSON: {error}{quote}")
    except KeyError as error:
        problems.append(f"{place}: the key {error} is missing{quote}")
    except (TypeError, AttributeError, IndexError, RecursionError):
        problems.append(f"{place}: this does not have the format's layout{quote}")
    except (ValueError, OverflowError) as error:
        problems.append(f"{place}: {error}{quote}")
