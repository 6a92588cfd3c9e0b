"""The image files that typed words stand for."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from concern.errors import InputError
from data.images import IMAGE_SUFFIXES, images_in


def find_images(words: Sequence[str]) -> list[Path]:
    """Each word is a file, a folder or a pattern."""
    images: list[Path] = []
    for word in map(os.path.expanduser, words):
        if (path := Path(word)).is_file() or not (path.is_dir() or glob.has_magic(word)):
            images.append(path)  # if it is missing, that is told with the other failures
            continue
        files = images_in(path) if path.is_dir() else map(Path, sorted(glob.glob(word, recursive=True)))  # noqa: PTH207
        if not (found := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
            raise InputError(f"there are no images in {word}")
        images += found
    return list(dict.fromkeys(images))
