"""A folder for each class."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from concern.config.slots import Objection
from concern.errors import InputError, raise_together, suggest
from concern.roles import Process, Sample
from data.classification.dataset import LabelledImages
from data.files.images import Orientation, images_in, read_header, read_image, skip_or_refuse

log = logging.getLogger("labrig")

NOT_CLASSES = (".", "__MACOSX")


class ClassFolders(LabelledImages):
    """Images in a folder for each class, which is named after it.

    Args:
        folder: Holds the classes' folders.
        processes: What each sample passes through, in order.
        classes: The names in order, for a set that lacks some; by default the folders', sorted.
        orientation: `upright` applies EXIF rotations, and `stored` does not.
        skip_unreadable: Leave out up to this many damaged images.
    """

    def __init__(
        self,
        folder: Path,
        processes: Sequence[Process] = (),
        classes: Sequence[str] | None = None,
        orientation: Orientation = "upright",
        skip_unreadable: NonNegativeInt = 0,
    ) -> None:
        found = class_folders(folder)
        numbers = {name: number for number, name in enumerate(classes or found)}
        problems = [
            f"{folder / name} is not among `classes`; {suggest(name, numbers, 'add it there')}"
            for name in found
            if name not in numbers
        ]
        files, labels, damaged = [], [], []
        for name in filter(numbers.__contains__, found):
            try:
                images = images_in(folder / name)
            except InputError as error:
                problems.append(str(error))
                continue
            for image in images:
                try:
                    read_header(image)
                    files.append(f"{name}/{image.name}")
                    labels.append(numbers[name])
                except InputError as error:
                    damaged.append(str(error))
        problems += skip_or_refuse(damaged, skip_unreadable)
        raise_together("the dataset has problems:", problems)
        super().__init__(np.array(labels, dtype=np.int64), list(numbers), processes)
        self.folder, self.orientation = folder, orientation
        # Not a list: reading a Python string changes its reference count, so forked workers would copy it.
        self.files = np.array(files)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if len(set(names := arguments.get("classes") or ())) < len(names):
            yield Objection("classes", "a class is named twice", "name each once")

    def load(self, index: int) -> Sample:
        file = self.folder / str(self.files[index])
        return self.sample(index, read_image(file, self.orientation), str(file))


def class_folders(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()}")
    entries = [one for one in folder.iterdir() if not one.name.startswith(NOT_CLASSES)]
    if not (names := sorted(one.name for one in entries if one.is_dir())):
        raise InputError(f"{folder.absolute()} holds no folders; put each class's images in one of its own")
    if loose := sorted(one.name for one in entries if not one.is_dir()):
        log.warning(f"files in {folder} that are in no class's folder are not read: {', '.join(loose[:9])}")
    return names
