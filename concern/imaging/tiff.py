"""Which of a TIFF's images are pages. The file holds no count: each frame points to the next."""

import struct
from collections.abc import Iterator
from itertools import count
from typing import Any

NEW_SUBFILE_TYPE, SUBFILE_TYPE = 254, 255  # tags; the second is the older way to say the same
THUMBNAIL_OR_MASK, REDUCED = 0b101, 2  # bits of the first, and a value of the second
# As Pillow reports it.
DAMAGE = (OSError, EOFError, ValueError, SyntaxError, TypeError, KeyError, struct.error)


def page_frames(tiff: Any, with_lost: bool = False) -> Iterator[int]:
    """The frames that are pages, without decoding any. This moves `tiff` about.

    With `with_lost`, a frame that is pointed to but is not there counts too, so that reading it can fail.
    """
    has_pages = is_lost = False
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            is_lost = bool(tiff.tag_v2.next)  # Pillow also stops where the pointer was cut off
            break
        except DAMAGE:
            if is_lost := tiff.tell() != frame or not tiff.tag_v2:
                break
        if is_page(tiff.tag_v2):
            has_pages = True
            yield frame
    if not has_pages:  # a thumbnail that was saved alone
        yield 0
    if is_lost and with_lost:
        yield frame


def is_page(tags: Any) -> bool:
    kind = tags.get(NEW_SUBFILE_TYPE)
    return not (isinstance(kind, int) and kind & THUMBNAIL_OR_MASK) and tags.get(SUBFILE_TYPE) != REDUCED
