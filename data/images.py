"""Reading image files."""

import logging
import warnings
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from concern.config.bounds import LARGEST_SIDE
from concern.errors import InputError
from concern.roles import Sample

log = logging.getLogger("labrig")

Orientation = Literal["stored", "upright"]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
OTHER_IMAGES = {".heic", ".heif", ".avif", ".gif", ".pdf", ".jp2"}
LARGEST_PIXELS = 150_000_000
LIMITS = f"{LARGEST_PIXELS // 10**6} megapixels, or {LARGEST_SIDE:,} pixels a side"
EXIF_ORIENTATION = 0x0112
END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}


class Header(NamedTuple):
    width: int
    height: int
    turned: bool  # an EXIF tag says to rotate or mirror it for display


def read_header(path: Path) -> Header:
    """Refuse a missing, oversized or truncated image, usually without decoding it."""
    too_large = f"{path} passes the limit of {LIMITS}; scale it down"
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"), Image.open(file) as image:
            if image.width * image.height > LARGEST_PIXELS or max(image.size) > LARGEST_SIDE:
                raise InputError(too_large)
            turned = "exif" in image.info and image.getexif().get(EXIF_ORIENTATION, 1) in range(2, 9)
            file.seek(max(path.stat().st_size - 64, 0))
            if END_MARKS.get(str(image.format), b"") not in file.read():
                image.load()  # raises if the file is truncated, but not if other data just follows the image
            return Header(image.width, image.height, turned)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except FileNotFoundError:
        raise InputError(f"there is no image {path.absolute()}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise unreadable(path, getattr(error, "strerror", None)) from None


def read_image(path: Path, orientation: Orientation = "stored") -> np.ndarray:
    """8-bit BGR. Transparent parts are white, as a viewer would show them."""
    flags = cv2.IMREAD_COLOR
    if orientation == "stored":
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    try:
        encoded = np.frombuffer(path.read_bytes(), np.uint8)  # cv2.imread fails on non-ASCII paths in Windows
        image = cv2.imdecode(encoded, flags)
    except (OSError, cv2.error) as error:
        raise unreadable(path, getattr(error, "strerror", None)) from None
    if image is None:
        raise unreadable(path)
    return image if path.suffix.lower() in (".jpg", ".jpeg") else on_white(image, path)


def on_white(image: np.ndarray, path: Path) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
        if not opened.has_transparency_data or opened.size != image.shape[1::-1]:
            return image
        opacity = np.asarray(opened.convert("RGBA"))[..., 3:] / np.float32(255)
    return (image * opacity + 255 * (1 - opacity)).round().astype(np.uint8)


def unreadable(path: Path, reason: str | None = None) -> InputError:
    return InputError(f"cannot read {path}: {reason}" if reason else f"{path} is damaged or is not an image")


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


def images_in(folder: Path) -> list[Path]:
    """The images directly in a folder, with a warning for any that are passed over."""
    files = visible_files(folder)
    skipped = [file.name for file in files if file.suffix.lower() in OTHER_IMAGES]
    for inner in sorted(one for one in folder.iterdir() if one.is_dir() and not one.name.startswith(".")):
        if any(one.suffix.lower() in IMAGE_SUFFIXES for one in inner.glob("*")):
            skipped.append(f"{inner.name}/")
    if skipped:
        log.warning(f"subfolders and other kinds of image in {folder} are not read: {', '.join(skipped[:9])}")
    if images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    raise InputError(f"{folder.absolute()} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")


def pixels_of(sample: Sample, process: object) -> np.ndarray:
    if not isinstance(sample["image"], np.ndarray):
        raise InputError(f"{type(process).__name__} needs pixels, not a tensor; put it before NormalizeImage")
    return sample["image"]
