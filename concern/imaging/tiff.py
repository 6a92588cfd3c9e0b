"""Which of a TIFF's images are pages."""

import struct
from collections.abc import Iterator
from itertools import count
from typing import Any

NEW_SUBFILE_TYPE, SUBFILE_TYPE = 254, 255  # tags; the second is the older way to say the same
THUMBNAIL_OR_MASK, REDUCED = 0b101, 2  # bits of the first, and a value of the second
DAMAGE = (OSError, ValueError, SyntaxError, TypeError, KeyError, struct.error)  # as Pillow reports it


def page_frames(tiff: Any) -> Iterator[int]:
    """The frames that are pages, damaged ones too, without decoding any. This moves `tiff` about."""
    has_pages = False
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            break
        except DAMAGE:
            if tiff.tell() != frame:  # the list of frames itself breaks off here
                yield frame
                return
        if is_page(tiff.tag_v2):
            has_pages = True
            yield frame
    if not has_pages:  # a thumbnail that was saved alone
        yield 0


def is_page(tags: Any) -> bool:
    kind = tags.get(NEW_SUBFILE_TYPE)
    return not (isinstance(kind, int) and kind & THUMBNAIL_OR_MASK) and tags.get(SUBFILE_TYPE) != REDUCED
