"""Reading a PDF page's /UserUnit, the number of points in its unit of length, which PDFium ignores."""

import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from concern.extras import require

KEY = b"/UserUnit"
OBJECT_STREAM = b"/ObjStm"  # Such a stream holds other objects, such as pages, and is usually compressed.
NUMBER = rb"\s*(\d*\.?\d+)"
CHUNK_BYTES = 1 << 16


def user_unit_of(document: Any, index: int) -> float:
    """Return the /UserUnit of the page at `index` in a PDFium document, which is 1 by default.

    PDFium has no call for a page's keys. But it writes them all, neither compressed nor encrypted, when it
    saves a copy of the page.
    """
    with closing(require("pypdfium2").PdfDocument.new()) as copy, io.BytesIO() as file:
        copy.import_pages(document, [index])
        copy.save(file)
        content = file.getvalue()
    match = re.search(KEY + NUMBER + rb"( 0 R)?", content)
    if match and match[2]:  # The value is a reference to another object.
        match = re.search(rb"\n%b 0 obj" % match[1] + NUMBER, content)
    return (float(match[1]) or 1.0) if match else 1.0


def may_have_user_units(path: Path) -> bool:
    """Return whether a page of a PDF may have a /UserUnit. If none can, no page has to be copied to see."""
    with path.open("rb") as file:
        if any(positions_of(KEY, chunks_from(file, 0))):
            return True
        try:
            for position in list(positions_of(OBJECT_STREAM, chunks_from(file, 0))):
                if any(positions_of(KEY, inflate_stream(file, position))):
                    return True
        except zlib.error:  # The stream is encrypted, or coded in another way.
            return True
    return False


def chunks_from(file: BinaryIO, position: int) -> Iterator[bytes]:
    """Return an iterator over a file's bytes from `position` on, in chunks."""
    file.seek(position)
    return iter(partial(file.read, CHUNK_BYTES), b"")


def positions_of(word: bytes, chunks: Iterable[bytes]) -> Iterator[int]:
    """Yield the position after each occurrence of `word` in the joined chunks."""
    end = 0
    text = b""
    for chunk in chunks:
        text = text[1 - len(word) :] + chunk
        end += len(chunk)
        for match in re.finditer(word, text):
            yield end - len(text) + match.end()


def inflate_stream(file: BinaryIO, position: int) -> Iterator[bytes]:
    """Yield the decompressed chunks of the first stream after `position` in a PDF, or raise zlib.error."""
    file.seek(position)
    header = file.read(1024)
    keyword = re.search(rb"stream\r?\n", header)
    if not keyword or b"/Predictor" in header[: keyword.start()]:
        raise zlib.error
    inflater = zlib.decompressobj()
    for chunk in chunks_from(file, position + keyword.end()):
        yield inflater.decompress(chunk)
        if inflater.eof:
            return
