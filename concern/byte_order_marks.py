"""The encoding that a text file declares in its first bytes."""

import codecs
from pathlib import Path

# Excel's "Unicode Text" and the output of Windows PowerShell start with the mark of UTF-16.
CODECS_BY_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def marked_encoding(file: Path) -> str | None:
    """Return the codec that a file declares by its byte order mark, or None if it has no such mark."""
    with file.open("rb") as stream:
        start = stream.read(4)
    return next((codec for mark, codec in CODECS_BY_MARK.items() if start.startswith(mark)), None)
