"""The image that goes with a page's pre-labels."""

from pathlib import Path

import cv2
from PIL import Image

from concern.files import atomically
from concern.imaging.decoding import TURNS, orientation_tag
from data.files.images import reporting_image_errors
from experiment.tasks.documents.outputs.writer import PageResult

SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # Every labelling tool shows these formats.


def save_image(result: PageResult, folder: Path) -> str | None:
    """Put the page's image into `folder`, and return its file's name.

    If a different image has that name, which may have labels of its own, nothing is written and the result is
    None.
    """
    suffix, content = encode_image(result)
    path = folder / f"{result.stem}{suffix}"
    if path.exists():
        return path.name if path.read_bytes() == content else None
    with atomically(path) as file:
        file.write(content)
    return path.name


def encode_image(result: PageResult) -> tuple[str, bytes]:
    """Return the suffix and the content of an image file for the page.

    That is the original file if all tools show it alike, and otherwise the pixels that the model saw. Tools
    differ on EXIF rotations, transparency and 16 bits.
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
