"""Replacing characters that may occur in recognised text or a file name, but that output formats forbid."""

import re

BREAKS = re.compile(r"[\t-\r\x1c-\x1e\x85\u2028\u2029]")
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str | None) -> str:
    """Return `text` as one line that XML and HTML allow.

    Tabs and line breaks become spaces, other control characters become U+FFFD, and the ends are stripped.
    """
    return UNPRINTABLE.sub("\ufffd", BREAKS.sub(" ", text or "")).strip()
