"""The names of text encodings."""

import codecs


def python_encoding(name: str) -> str:
    """The codec to read with: for UTF-8, the one that also drops a BOM."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
