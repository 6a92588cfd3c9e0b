"""Rendering the pages of a PDF as pixels, with pypdfium2."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from concern.errors import InputError, naming_file_in_errors
from concern.extras import require
from data.files.images import LIMITS, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, is_too_large

log = logging.getLogger("labrig")

POINTS_PER_INCH = 72
PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even between different documents.


@contextmanager
def open_pdf(path: Path) -> Iterator[Any]:
    """Open a PDF for a `with` block, during which no other thread may use PDFium.

    Raise an InputError if the file needs a password or is damaged.
    """
    with naming_file_in_errors(path):
        pdfium = require("pypdfium2")
    with PDFIUM_LOCK:
        try:
            document = pdfium.PdfDocument(path)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise InputError(f"{path} is locked; save a copy that opens without a password") from None
            raise InputError(f"{path} is damaged, is not a PDF, or has no pages") from None
        with closing(document):
            document.init_forms()  # Without this, what was typed into a form would not be drawn.
            yield document


def count_pages(path: Path) -> int:
    """Return the number of pages in a PDF."""
    with open_pdf(path) as document:
        return len(document)


def render_page(path: Path, number: int, dpi: float) -> np.ndarray:
    """Render page `number` of a PDF, counted from 1, as 8-bit BGR, cropped and rotated as in a viewer.

    The file is reopened for each page, since PDFium keeps all that it has read in memory until the document
    is closed. Raise an InputError if the page is damaged or too large.
    """
    name = f"page {number} of {path}"
    with open_pdf(path) as document:
        pdfium = require("pypdfium2")
        try:
            page = document[number - 1]
            refuse_if_too_large(name, page.get_width(), page.get_height(), dpi)
            # PDFium would leave out a picture that it cannot decode, and say nothing.
            pictures = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
            if not all(picture.get_metadata().bits_per_pixel for picture in pictures):
                raise InputError(f"{name} is damaged: a picture on it cannot be decoded")
            # The output size is rounded up, so a floating-point error could add a pixel, which would blur a
            # scan that has exactly this dpi. A slightly smaller scale avoids that.
            with closing(page.render(dpi / POINTS_PER_INCH * (1 - 1e-6))) as bitmap:
                pixels = bitmap.to_numpy().copy()
        except pdfium.PdfiumError:
            raise InputError(f"{name} is damaged") from None
        if not pdfium.raw.FPDFPage_CountObjects(page) and pixels.min() == 255:
            log.warning(f"{name} has nothing on it: it is empty, or its contents are damaged")
        return pixels


def refuse_if_too_large(name: str, width_points: float, height_points: float, dpi: float) -> None:
    """Raise an InputError if a PDF page would have too many pixels when rendered at `dpi`.

    The message gives the highest dpi that fits. `name` describes the page, such as "page 2 of a.pdf".
    """
    width_inches, height_inches = width_points / POINTS_PER_INCH, height_points / POINTS_PER_INCH
    if is_too_large(width_inches * dpi, height_inches * dpi):
        highest_dpi = min(
            math.sqrt(MAX_IMAGE_PIXELS / (width_inches * height_inches)),
            MAX_IMAGE_SIDE / max(width_inches, height_inches),
        )
        raise InputError(
            f"at {dpi:g} dpi, {name} passes the limit of {LIMITS}; "
            f"lower the dpi to {int(highest_dpi)} or less"
        )
