"""Any image file or document, one page at a time."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from concern.errors import InputError
from concern.imaging.decoding import decode_frame
from concern.imaging.tiff import page_frames
from data.files import pdf
from data.files.images import (
    IMAGE_SUFFIXES,
    TOO_LARGE,
    Orientation,
    is_too_large,
    read_header,
    read_image,
    reading,
    warn_if_animated,
    warn_if_stretched,
)

DOCUMENT_SUFFIXES = IMAGE_SUFFIXES | {".pdf"}
MOST_PAGES = 5_000
DEFAULT_DPI = 300
DPI_RANGE = (10, 2400)


@dataclass(frozen=True)
class Page:
    """A page that is yet to be read. It holds no pixels and no open file."""

    path: Path
    number: int | None  # from 1; None for a file that is one image
    read: Callable[[], np.ndarray]  # gives 8-bit BGR, or raises an InputError
    dpi: float | None = None  # at which a PDF's page is drawn

    def __str__(self) -> str:
        return f"page {self.number} of {self.path}" if self.number else str(self.path)

    @property
    def stem(self) -> str:
        return f"{self.path.stem}_p{self.number}" if self.number else self.path.stem


def pages_of(path: Path, orientation: Orientation = "upright", dpi: float = DEFAULT_DPI) -> list[Page]:
    """Raises an InputError if the file as a whole cannot be read. A damaged page raises when it is read."""
    if is_pdf(path):
        numbers = range(1, within_limit(path, pdf.count_pages(path)) + 1)
        return [Page(path, number, partial(pdf.render_page, path, number, dpi), dpi) for number in numbers]
    with reading(path), Image.open(path) as image:
        frames = frames_of(image, path)
    if len(frames) == 1:
        return [Page(path, None, partial(read_whole, path, orientation))]
    return [
        Page(path, number, partial(read_tiff_page, path, number, frames, orientation))
        for number in range(1, len(frames) + 1)
    ]


def frames_of(image: Image.Image, name: object) -> list[int]:
    """Those that are pages. This moves a TIFF about."""
    warn_if_animated(image, name)
    frames, has_warned = [], False
    found = page_frames(image, with_lost=True) if image.format == "TIFF" else [0]
    for frame in islice(found, MOST_PAGES + 1):
        frames.append(frame)
        has_warned = has_warned or warn_if_stretched(image, name)
    within_limit(name, len(frames))
    return frames


def check_dpi(dpi: float) -> None:
    if not (isinstance(dpi, int | float) and DPI_RANGE[0] <= dpi <= DPI_RANGE[1]):
        raise InputError(f"the dpi must be a number from {DPI_RANGE[0]} to {DPI_RANGE[1]}, not {dpi!r}")


def is_pdf(path: Path) -> bool:
    """By its first bytes too, since an upload often has no suffix."""
    with reading(path), path.open("rb") as file:
        return file.read(5) == b"%PDF-" or path.suffix.lower() == ".pdf"


def within_limit(name: object, pages: int) -> int:
    if pages > MOST_PAGES:
        raise InputError(f"{name} passes the limit of {MOST_PAGES:,} pages; split it")
    return pages


def read_whole(path: Path, orientation: Orientation) -> np.ndarray:
    read_header(path)
    return read_image(path, orientation)


def read_tiff_page(path: Path, number: int, frames: list[int], orientation: Orientation) -> np.ndarray:
    name = f"page {number} of {path}"
    if_damaged = f"{name} (the last that can be found)" if number == len(frames) else name
    with reading(path, if_damaged), path.open("rb") as file, Image.open(file) as image:
        image.seek(frames[number - 1])
        if is_too_large(*image.size):
            raise InputError(f"{name} {TOO_LARGE}")
        encoded = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return decode_frame(image, encoded, orientation == "upright")
