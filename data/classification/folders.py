"""The classification dataset that has a folder of images for each class."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from concern.config.markers import Objection
from concern.errors import InputError, raise_together, suggest
from concern.roles import Process, Sample
from data.classification.dataset import LabelledImages
from data.files.images import (
    IMAGE_SUFFIXES,
    Orientation,
    images_in,
    log_rotated_images,
    read_header,
    read_image,
    skip_or_refuse,
    visible_files,
)

log = logging.getLogger("labrig")

HIDDEN_PREFIXES = (".", "__MACOSX")  # Tools leave such folders behind, and they are not classes.


class ClassFolders(LabelledImages):
    """Images in a folder for each class. A folder's name is the name of its class.

    Args:
        folder: The folder that holds the classes' folders.
        processes: The data processes that each sample passes through, in order.
        classes: The names of all the classes in order, for a dataset that lacks some. By default they are
            the folders' names, sorted.
        orientation: `upright` applies EXIF rotations, and `stored` does not.
        skip_unreadable: Leave out up to this many damaged images.
        subfolders: Whether the images in the subfolders of a class's folder belong to that class. It is
            needed only if there are such images.
    """

    def __init__(
        self,
        folder: Path,
        processes: Sequence[Process] = (),
        classes: Sequence[str] | None = None,
        orientation: Orientation = "upright",
        skip_unreadable: NonNegativeInt = 0,
        subfolders: bool | None = None,
    ) -> None:
        """List the images and check each one's header. Report all problems together in one InputError."""
        folder_names = class_folders(folder)
        class_numbers = {name: number for number, name in enumerate(classes or folder_names)}
        problems = [
            f"{folder / name} is not among `classes`; {suggest(name, class_numbers, 'add it there')}"
            for name in folder_names
            if name not in class_numbers
        ]
        files: list[str] = []
        labels = []
        left_out_rows: dict[int, str] = {}
        rotated_count = 0
        for name in folder_names:
            if name not in class_numbers:
                continue
            try:
                images = images_of_class(folder / name, subfolders)
            except InputError as error:
                problems.append(str(error))
                continue
            for image in images:
                try:
                    rotated_count += read_header(image).is_turned
                except InputError as error:
                    left_out_rows[len(files) + len(left_out_rows)] = str(error)
                    continue
                files.append(image.relative_to(folder).as_posix())
                labels.append(class_numbers[name])
        problems += skip_or_refuse(list(left_out_rows.values()), skip_unreadable)
        raise_together("the dataset has problems:", problems)
        log_rotated_images(folder, rotated_count, orientation)
        super().__init__(np.array(labels, dtype=np.int64), list(class_numbers), processes)
        self.folder = folder
        self.left_out_rows = left_out_rows
        self.orientation = orientation
        # With a list instead of an array, reference counting would make forked workers copy every string.
        self.files = np.array(files)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error if `classes` has a duplicate name."""
        names = arguments.get("classes") or ()
        if len(set(names)) < len(names):
            yield Objection("classes", "a class is named twice", "name each once")

    def data_fingerprint(self) -> dict[str, Any]:
        """Return the values to hash to detect a change of the data: each sample's file and class name."""
        folder = self.folder.absolute()
        return {
            "images": [f"{folder}{os.sep}{file}" for file in self.files.tolist()],
            "classes": self.class_names(),
        }

    def load(self, index: int) -> Sample:
        """Read an image from its file, and return it with its label, before any data process."""
        file = self.folder / str(self.files[index])
        return self.make_sample(index, read_image(file, self.orientation), str(file))


def images_of_class(folder: Path, subfolders: bool | None) -> list[Path]:
    """Return the sorted images in a class's folder, with those at any depth below it if `subfolders`.

    If there are such images and `subfolders` is None, raise an InputError, since they may be samples, rejects
    or the folders of other classes.
    """
    inner_images = sorted(
        path
        for path in folder.glob("*/**/*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(HIDDEN_PREFIXES) for part in path.relative_to(folder).parts)
    )
    if not inner_images or subfolders is False:
        return images_in(folder)
    if subfolders is None:
        raise InputError(
            f"{folder} has images in subfolders, such as {inner_images[0]}; set `subfolders` to `true` if "
            f"they are of the class {folder.name}, or to `false` to leave them out, or correct `folder`"
        )
    return [path for path in visible_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES] + inner_images


def class_folders(folder: Path) -> list[str]:
    """Return the class names of a dataset, which are the sorted names of `folder`'s visible subfolders.

    Raise an InputError if there are none. Warn about files directly in `folder`, which belong to no class.
    """
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()}")
    paths = [path for path in folder.iterdir() if not path.name.startswith(HIDDEN_PREFIXES)]
    names = sorted(path.name for path in paths if path.is_dir())
    if not names:
        raise InputError(f"{folder.absolute()} holds no folders; put each class's images in one of its own")
    if loose_files := sorted(path.name for path in paths if not path.is_dir()):
        log.warning(
            f"files in {folder} that are in no class's folder are not read: {', '.join(loose_files[:9])}"
        )
    return names
