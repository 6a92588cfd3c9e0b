"""The image files that typed words stand for."""

import glob
import os
from collections.abc import Sequence, Set
from pathlib import Path

from concern.errors import InputError
from data.files.images import IMAGE_SUFFIXES, images_in


def find_images(words: Sequence[str], suffixes: Set[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Each word is a file, a folder or a pattern."""
    images: list[Path] = []
    for word in map(os.path.expanduser, words):
        if (path := Path(word)).is_file() or not (path.is_dir() or glob.has_magic(word)):
            images.append(path)  # if it is missing, that is told with the other failures
            continue
        files = images_in(path, suffixes) if path.is_dir() else matching(word)
        if not (found := [file for file in files if file.suffix.lower() in suffixes]):
            raise InputError(f"there are no images in {word}")
        images += found
    return list(dict.fromkeys(images))


def matching(pattern: str) -> list[Path]:
    return [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
