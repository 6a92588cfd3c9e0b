"""Where the images are that a file of labels names. Each tool has its own habit."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os.path import isfile
from pathlib import Path, PurePosixPath

from data.files.images import visible_files

PPOCRLABEL_FILES = ("label.txt", "cache.cach")
LONGEST_PATH = 50  # folders
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


@dataclass
class Places:
    """Each method gives the first place that holds the image, or else the one to report as missing."""

    folder: Path
    labels: Path

    def of_export(self, name: str, subset: str = "") -> Path:
        """docTR's and CVAT's images lie in `images`, a CVAT project's in a folder for each subset."""
        folders = (self.folder, self.folder / "images")
        return first_file([one / inner / path_of(name) for inner in (subset, "") for one in folders])

    def of_paddle(self, name: str) -> Path:
        """PPOCRLabel starts each name with that of its folder, which may have been renamed since."""
        path, folder = path_of(name), self.folder.resolve()
        is_its_own = self.labels.name.lower() in PPOCRLABEL_FILES and self.labels.parent.resolve() == folder
        if len(path.parts) == 2 and (is_its_own or path.parts[0] == folder.name):
            return first_file([self.folder / path, self.folder / path.name])
        return self.folder / path

    def of_label_studio(self, name: str) -> Path:
        """The path is the server's, so its longest end that exists here counts."""
        parts = path_of(name).parts[-LONGEST_PATH:]
        ends = [Path(*parts[start:]) for start in range(len(parts))]
        original = UPLOAD_PREFIX.sub("", parts[-1]) if "upload" in parts else parts[-1]
        places = [folder / end for end in ends for folder in (self.folder, self.folder / "images")]
        if "upload" in parts and not any(map(isfile, places)):
            places = self.as_uploaded.get(original, [])
            if len(places) > 1:
                raise ValueError(f"{name} may be {places[0]} or {places[1]}; give it the name {parts[-1]}")
        return next(filter(isfile, places), self.folder / original)

    @cached_property
    def as_uploaded(self) -> dict[str, list[Path]]:
        """The files by the names that they would have on the server, which keeps few kinds of character."""
        files = defaultdict(list)
        for folder in filter(Path.is_dir, (self.folder, self.folder / "images")):
            for file in visible_files(folder):
                files[re.sub(r"[^-\w.]", "", file.name.strip().replace(" ", "_"))].append(file)
        return files


def path_of(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def first_file(places: list[Path]) -> Path:
    return next(filter(isfile, places), places[0])


def usual_label_dir(image_dir: Path, suffixes: Iterable[str]) -> Path:
    """Beside the images, or else where YOLO keeps them: `labels` in place of the path's last `images`."""
    parts = image_dir.absolute().parts
    if "images" in parts and not any(file.suffix.lower() in suffixes for file in visible_files(image_dir)):
        last = len(parts) - 1 - parts[::-1].index("images")
        if (folder := Path(*parts[:last], "labels", *parts[last + 1 :])).is_dir():
            return folder
    return image_dir
