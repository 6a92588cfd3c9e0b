"""Reading image files."""

import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH

from concern.config.bounds import LARGEST_SIDE
from concern.errors import InputError
from concern.imaging.decoding import TURNS, decode, orientation_tag
from concern.imaging.tiff import DAMAGE, page_frames
from concern.quiet import IGNORING_WARNINGS
from concern.roles import Sample

log = logging.getLogger("labrig")

Orientation = Literal["stored", "upright"]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
OTHER_IMAGES = {".heic", ".heif", ".avif", ".gif", ".pdf", ".jp2"}
LARGEST_PIXELS = 150_000_000
LIMITS = f"{LARGEST_PIXELS // 10**6} megapixels, or {LARGEST_SIDE:,} pixels a side"
TOO_LARGE = f"passes the limit of {LIMITS}; scale it down"
ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")  # a JPEG's other frames are previews or depth maps
DARK = 64  # of 255: 14 bits, read as 16, stay under this
END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}


class Header(NamedTuple):
    width: int  # as stored
    height: int
    format: str
    tag: int  # EXIF's orientation

    @property
    def turned(self) -> bool:
        """Whether a viewer rotates or mirrors it."""
        return self.tag in TURNS

    def size(self, orientation: Orientation) -> tuple[int, int]:
        on_its_side = orientation == "upright" and self.tag in (5, 6, 7, 8)
        return (self.height, self.width) if on_its_side else (self.width, self.height)


def is_too_large(width: float, height: float) -> bool:
    return width * height > LARGEST_PIXELS or max(width, height) > LARGEST_SIDE


def read_header(path: Path) -> Header:
    """Refuse a missing, oversized or truncated image, or one of several pages, usually without decoding."""
    with reading(path), path.open("rb") as file, Image.open(file) as image:
        if image.format == "TIFF":
            first, *others = islice(page_frames(image), 2)
            if others:
                raise InputError(f"{path} has several pages, where one image is needed; save each as a file")
            image.seek(first)
        if is_too_large(*image.size):
            raise InputError(f"{path} {TOO_LARGE}")
        is_png = image.format == "PNG"  # whose EXIF block, of up to 64 KiB, may follow its pixels
        file.seek(max(path.stat().st_size - (2**16 if is_png else 0) - 64, 0))
        tail = file.read()
        if END_MARKS.get(str(image.format), b"") not in tail[-64:] or (is_png and b"eXIf" in tail):
            image.load()  # raises if the file is truncated, but not if other data just follows the image
        tags = getattr(image, "tag_v2", {})  # for a TIFF, Pillow's size may be the upright one
        size = tags.get(IMAGEWIDTH, image.width), tags.get(IMAGELENGTH, image.height)
        return Header(*size, str(image.format), orientation_tag(image))


def read_image(path: Path, orientation: Orientation = "stored") -> np.ndarray:
    """8-bit BGR. Transparent parts are white, as a viewer would show them."""
    with reading(path):
        image = decode(path.read_bytes(), orientation == "upright")
    if image is None:
        raise unreadable(path)
    return image


@contextmanager
def reading(path: Path, page: str | None = None) -> Iterator[None]:
    """Turn the errors of the image libraries into ones that name the file, or a `page` of it."""
    try:
        with IGNORING_WARNINGS:
            yield
    except Image.DecompressionBombError:
        raise InputError(f"{page or path} {TOO_LARGE}") from None
    except FileNotFoundError:
        raise InputError(f"there is no image {path.absolute()}") from None
    except (*DAMAGE, cv2.error) as error:
        raise unreadable(path, getattr(error, "strerror", None), page) from None


def unreadable(path: Path, reason: str | None = None, page: str | None = None) -> InputError:
    name = page or path
    if reason:
        return InputError(f"cannot read {name}: {reason}")
    if path.suffix.lower() == ".pdf":
        return InputError(f"{name} is a PDF, where an image is needed; save each page as a PNG file")
    if path.suffix.lower() in (".tif", ".tiff"):
        return InputError(f"{name} is damaged, or is a rare kind of TIFF; save it as 8-bit RGB or as PNG")
    return InputError(f"{name} is damaged or is not an image")


def warn_if_dark(pixels: np.ndarray, name: object) -> None:
    if (brightest := pixels.max()) < DARK:
        log.warning(
            f"{name} is almost black: its brightest value is {brightest} of 255. "
            "If it holds 10, 12 or 14 bits in 16, scale its values up to 65,535"
        )


def warn_if_animated(image: Image.Image, name: object) -> None:
    if image.format in ANIMATIONS and getattr(image, "is_animated", False) and not image.tell():
        log.warning(f"only the first frame of {name} is read; save each as a file, or all as a TIFF")


def warn_if_stretched(image: Image.Image, name: object) -> bool:
    """As a fax of 204 × 98 dpi is."""
    try:
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
    except (TypeError, ValueError):  # a damaged tag does not spoil the pixels
        return False
    if is_stretched := 0 < 1.2 * min(across, down) < max(across, down):
        log.warning(
            f"{name} has pixels that are not square ({across:.0f} × {down:.0f} dpi), so it is read "
            "distorted; resize it to one resolution"
        )
    return is_stretched


def skip_or_refuse(unreadable: list[str], allowed: int) -> list[str]:
    """The problems to raise if more than `allowed` images cannot be read. Fewer get a warning."""
    if len(unreadable) > allowed:
        advice = f"{len(unreadable)} images cannot be read: mend them, or allow that with `skip_unreadable`"
        return [advice, *unreadable]
    if unreadable:
        log.warning("\n  ".join([f"skipping {len(unreadable)} images:", *unreadable]))
    return []


def visible_files(folder: Path) -> list[Path]:
    """The files of a folder in name order, less hidden ones such as macOS's `._img.jpg`."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()}")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())


def images_in(folder: Path, suffixes: Set[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The images directly in a folder, with a warning for any that are passed over."""
    files = visible_files(folder)
    skipped = [file.name for file in files if file.suffix.lower() in OTHER_IMAGES - set(suffixes)]
    for inner in sorted(one for one in folder.iterdir() if one.is_dir() and not one.name.startswith(".")):
        if any(one.suffix.lower() in suffixes for one in inner.glob("*")):
            skipped.append(f"{inner.name}/")
    if skipped:
        log.warning(f"subfolders and other kinds of image in {folder} are not read: {', '.join(skipped[:9])}")
    if images := [file for file in files if file.suffix.lower() in suffixes]:
        return images
    raise InputError(f"{folder.absolute()} holds no images ({', '.join(sorted(suffixes))})")


def pixels_of(sample: Sample, process: object) -> np.ndarray:
    if not isinstance(sample["image"], np.ndarray):
        raise InputError(f"{type(process).__name__} needs pixels, not a tensor; put it before NormalizeImage")
    return sample["image"]
