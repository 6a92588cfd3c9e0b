"""The classes into which every label format is read, and helpers that all the readers use."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from concern.errors import InputError
from concern.imaging.geometry import rotation, transform
from data.detection.formats.names import LabelFormat
from data.files import encodings

IGNORED_TEXT = "###"  # A region with this text counts neither as text nor as background.
MAX_LABEL_FILE_BYTES = 16 * 2**20  # The label file of one image may have this many bytes.
MAX_ANNOTATIONS_BYTES = 2**31  # A file with the labels of a whole dataset may have this many bytes.
MAX_COORDINATE_PIXELS = 1e6
SIZE_TOLERANCE_PIXELS = 2  # Tools round an image's size differently, as when they render a PDF.

# This is the width and height that the labels say their image has, or None if they do not say.
StatedSize = tuple[int, int] | None


@dataclass(frozen=True)
class LabelledRegion:
    """One ground-truth text region of an image: its outline as (x, y) points, and its transcription."""

    polygon: np.ndarray
    text: str
    line: int = 0  # This is its line in the label file, or 0 if the format has no lines.


class ImageEntry(NamedTuple):
    """One image's entry in a whole dataset's label file. Its `name` is not yet resolved to a path."""

    name: str
    regions: list[LabelledRegion]
    size: StatedSize


@dataclass(frozen=True)
class LabelledImage:
    """An image file with its labels."""

    image: Path
    source: Path  # The labels were read from this file.
    regions: list[LabelledRegion]
    size: StatedSize = None
    format: LabelFormat | None = None  # This hints at whether the labelling tool applied EXIF rotations.
    is_relative: bool = False  # If so, the coordinates are fractions of the image's width and height.

    def in_pixels(self, width: int, height: int) -> "LabelledImage":
        """Return these labels with their coordinates in pixels, for an image of this size."""
        if not self.is_relative:
            return self
        regions = [replace(region, polygon=region.polygon * (width, height)) for region in self.regions]
        return replace(self, regions=regions, is_relative=False)

    def as_fractions(self) -> "LabelledImage":
        """Return these labels with their coordinates as fractions of the size that they state, if any."""
        if self.is_relative or not self.size:
            return self
        regions = [replace(region, polygon=region.polygon / self.size) for region in self.regions]
        return replace(self, regions=regions, is_relative=True)

    def fits_size(self, width: int, height: int) -> bool:
        """Return whether this size matches the image size in the label file, or True if it states none.

        Labels in relative coordinates fit any image with the stated aspect ratio.
        """
        if not self.size:
            return True
        if self.is_relative:
            return self.fits_aspect_ratio(width, height)
        return max(abs(self.size[0] - width), abs(self.size[1] - height)) <= SIZE_TOLERANCE_PIXELS

    def fits_aspect_ratio(self, width: int, height: int) -> bool:
        """Return whether this size has the proportions of the size in the label file, if it states one."""
        return not self.size or math.isclose(self.size[0] * height, self.size[1] * width, rel_tol=0.02)

    def extent(self) -> np.ndarray:
        """Return the largest x and the largest y of all the regions, or zeros if there are none."""
        return np.max([(0, 0), *(region.polygon.max(axis=0) for region in self.regions)], axis=0)


def polygon_of(numbers: Any) -> np.ndarray:
    """Return coordinates, flat or in pairs, as a polygon of shape (n, 2). Raise a ValueError for bad ones."""
    polygon = np.array(numbers, dtype=np.float64)
    if not polygon.size or polygon.size % 2:
        raise ValueError(f"expected pairs of coordinates, found {polygon.size} numbers")
    if not np.abs(polygon).max() <= MAX_COORDINATE_PIXELS:  # NaN fails this comparison too.
        raise ValueError(f"a coordinate is not a number within {MAX_COORDINATE_PIXELS:.0f} pixels")
    return polygon.reshape(-1, 2)


def rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the four corners of an axis-aligned box, clockwise from its top left."""
    return polygon_of([left, top, right, top, right, bottom, left, bottom])


def rotate_about_centre(polygon: np.ndarray, degrees: float) -> np.ndarray:
    """Return a polygon rotated clockwise about the mean of its points."""
    if not degrees:
        return polygon
    centre = polygon.mean(axis=0)
    return polygon_of(transform(polygon - centre, rotation(degrees)) + centre)


def read_text(file: Path, encoding: str, max_bytes: int = MAX_LABEL_FILE_BYTES) -> str:
    """Return the text of a label file of at most `max_bytes`. The default limit suits a per-image file.

    A stray NUL character is allowed, since a file that is full of them fails when it is parsed.
    """
    return encodings.read_text(file, encoding, max_bytes, allow_nul=True)


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return `(line number, stripped line)` for each line of `text`, counting from 1.

    Lines of only whitespace, commas and semicolons are skipped, since a spreadsheet writes empty rows that
    way.
    """
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip(",; \t\xa0\r\f\v")]


@contextmanager
def collect_problems(problems: list[str], place: object, record_text: str = "") -> Iterator[None]:
    """Catch any error that a malformed record causes in the `with` block, and add a message to `problems`.

    The message starts with `place`, such as a file and line, and ends by quoting `record_text`.
    """
    quote = f": {record_text[:100]!r}" if record_text else ""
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
