"""Saving a page's image next to its pre-labels, which are predictions to be corrected in a labelling tool."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
from PIL import Image

from concern.files import atomically
from concern.imaging.decoding import TURNS, orientation_tag
from data.files.images import reporting_image_errors
from experiment.tasks.documents.outputs.writer import PageResult

SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # Every labelling tool shows these formats.


@contextmanager
def saving_image(result: PageResult, folder: Path) -> Iterator[str | None]:
    """Yield the file name of the page's image in `folder`. The image appears when the block ends.

    If a different image already has that name, it may have labels of its own. Nothing is then written, and
    None is yielded.
    """
    suffix, content = encode_image(result)
    path = folder / f"{result.stem}{suffix}"
    if path.exists():
        yield path.name if path.read_bytes() == content else None
        return
    with atomically(path) as file:
        file.write(content)
        file.flush()
        yield path.name


def save_image(result: PageResult, folder: Path) -> str | None:
    """Save the page's image in `folder` at once, and return what `saving_image` yields."""
    with saving_image(result, folder) as name:
        return name


def encode_image(result: PageResult) -> tuple[str, bytes]:
    """Return `(suffix, bytes)` of an image file that shows the page in a labelling tool.

    The original file is used if all tools display it in the same way. They differ on EXIF rotation,
    transparency and 16-bit images, so in other cases the pixels that the model saw are encoded.
    """
    page = result.page
    suffix = ".png"
    if not page.number:
        with reporting_image_errors(page.path), Image.open(page.path) as image:
            suffix = SUFFIXES.get(str(image.format), ".png")
            is_plain = image.mode in ("1", "L", "RGB") and not image.has_transparency_data
            is_still = not getattr(image, "is_animated", False)
            if image.format in SUFFIXES and is_plain and is_still and orientation_tag(image) not in TURNS:
                return suffix, page.path.read_bytes()
    return suffix, cv2.imencode(suffix, result.image)[1].tobytes()
