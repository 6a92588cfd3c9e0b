"""Finding the pages among the images (frames) in a TIFF, in which each frame points to the next."""

import io
import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

NEW_SUBFILE_TYPE = 254  # This tag says what kind of image a frame is.
THUMBNAIL_OR_MASK = 0b101  # These bits of NEW_SUBFILE_TYPE mark a frame that is not a page.
SUBFILE_TYPE = 255  # This tag is the older way to say the same.
REDUCED = 2  # This value of SUBFILE_TYPE marks a thumbnail.
BIG_TIFF = 43  # This version number in a header says that positions take 8 bytes, not 4.
# Pillow raises any of these for a damaged file.
DAMAGE_ERRORS = (OSError, EOFError, ValueError, SyntaxError, TypeError, KeyError, struct.error)


def page_frames(tiff: Any, include_missing: bool = False) -> Iterator[int]:
    """Yield the Pillow frame index of each page in an open TIFF, skipping thumbnails and masks.

    No pixels are decoded, but the current frame of `tiff` changes. With `include_missing`, a last frame that
    a truncated file points to but does not contain is yielded too, so that the attempt to read it reports the
    damage.
    """
    has_pages = False
    is_missing = False
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            is_missing = bool(tiff.tag_v2.next)  # Pillow also stops where the pointer itself was cut off.
            break
        except DAMAGE_ERRORS:
            # If Pillow reached the frame and read its tags, later frames may still be intact.
            is_missing = tiff.tell() != frame or not tiff.tag_v2
            if is_missing:
                break
        if is_page(tiff.tag_v2):
            has_pages = True
            yield frame
    if not has_pages:  # A thumbnail that was saved alone is the file's image.
        yield 0
    if is_missing and include_missing:
        yield frame


class TiffFromFrame(io.FileIO):
    """A TIFF that is open for reading, and whose header seems to point to a later frame as its first.

    Reaching a frame by its number takes a walk through all the frames before it. This takes none.

    Attributes:
        header: The bytes that are read in place of the file's own header.
    """

    def __init__(self, path: Path, offset: int) -> None:
        """Open the file, to be read from the frame whose tags are at the position `offset`."""
        super().__init__(path)
        start = super().read(8)
        order = "<" if start.startswith(b"II") else ">"
        if BIG_TIFF in start[2:4]:
            self.header = start + struct.pack(f"{order}Q", offset)
        else:
            self.header = start[:4] + struct.pack(f"{order}I", offset)
        self.seek(0)

    def readinto(self, buffer: Any) -> int | None:
        """Fill `buffer` from the file, with the changed header. A BufferedReader reads through this."""
        header = self.header[self.tell() :]
        count = super().readinto(buffer)
        header = header[: count or 0]
        buffer[: len(header)] = header
        return count


def is_page(tags: Any) -> bool:
    """Return whether the TIFF frame with these tags is a page, and not a thumbnail or a mask."""
    kind = tags.get(NEW_SUBFILE_TYPE)
    if isinstance(kind, int) and kind & THUMBNAIL_OR_MASK:
        return False
    return tags.get(SUBFILE_TYPE) != REDUCED
