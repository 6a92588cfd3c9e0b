"""Reading image files."""

from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError
from concern.roles import Sample

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}


def read_image(path: Path) -> np.ndarray:
    """The stored pixels as 8-bit BGR. An EXIF rotation is left alone, as the benchmarks' labels need."""
    try:
        encoded = np.fromfile(path, dtype=np.uint8)  # cv2.imread fails on non-ASCII paths in Windows
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}") from None
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{path} is damaged or is not an image; replace or remove it")
    return image


def visible_files(folder: Path) -> list[Path]:
    """The files of a folder in name order, less hidden ones such as macOS's `._img.jpg`."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()}")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())


def pixels_of(sample: Sample, process: object) -> np.ndarray:
    if not isinstance(sample["image"], np.ndarray):
        raise InputError(f"{type(process).__name__} needs pixels, not a tensor; put it before NormalizeImage")
    return sample["image"]
