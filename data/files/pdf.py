"""A PDF's pages as pixels, through pypdfium2."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from concern.errors import InputError, naming
from concern.extras import require
from data.files.images import LARGEST_PIXELS, LARGEST_SIDE, LIMITS, is_too_large

log = logging.getLogger("labrig")

POINTS_PER_INCH = 72
ONE_AT_A_TIME = threading.Lock()  # PDFium is not thread-safe, even between different documents


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    with naming(path):
        pdfium = require("pypdfium2")
    with ONE_AT_A_TIME:
        try:
            document = pdfium.PdfDocument(path)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise InputError(f"{path} is locked; save a copy that opens without a password") from None
            raise InputError(f"{path} is damaged, is not a PDF, or has no pages") from None
        with closing(document):
            document.init_forms()  # or what was typed into a form would not be drawn
            yield document


def count_pages(path: Path) -> int:
    with opened(path) as document:
        return len(document)


def render_page(path: Path, number: int, dpi: float) -> np.ndarray:
    """8-bit BGR, cropped and turned as a viewer shows the page.

    The file is opened for each page, since PDFium keeps all that it has read until a document is closed.
    """
    name = f"page {number} of {path}"
    with opened(path) as document:
        pdfium = require("pypdfium2")
        try:
            page = document[number - 1]
            refuse_if_too_large(name, page.get_width(), page.get_height(), dpi)
            # PDFium would leave out a picture that it cannot decode, and say nothing.
            pictures = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
            if not all(picture.get_metadata().bits_per_pixel for picture in pictures):
                raise InputError(f"{name} is damaged: a picture on it cannot be decoded")
            # Sizes are rounded up, so a float's error would add a pixel and blur a scan of this resolution.
            with closing(page.render(dpi / POINTS_PER_INCH * (1 - 1e-6))) as bitmap:
                pixels = bitmap.to_numpy().copy()
        except pdfium.PdfiumError:
            raise InputError(f"{name} is damaged") from None
        if not pdfium.raw.FPDFPage_CountObjects(page) and pixels.min() == 255:
            log.warning(f"{name} has nothing on it: it is empty, or its contents are damaged")
        return pixels


def refuse_if_too_large(name: str, width: float, height: float, dpi: float) -> None:
    across, down = width / POINTS_PER_INCH, height / POINTS_PER_INCH
    if is_too_large(across * dpi, down * dpi):
        most = min(math.sqrt(LARGEST_PIXELS / (across * down)), LARGEST_SIDE / max(across, down))
        raise InputError(
            f"at {dpi:g} dpi, {name} passes the limit of {LIMITS}; lower the dpi to {int(most)} or less"
        )
