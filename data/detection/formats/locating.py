"""Finding the image that a file of labels names. Each labelling tool writes such names in its own way."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from os.path import isfile
from pathlib import Path, PurePosixPath

from data.files.images import visible_files

PPOCRLABEL_FILES = ("label.txt", "cache.cach")
MAX_PATH_PARTS = 50
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file.


@dataclass
class ImageLocator:
    """Finds, under `image_dir`, the images that `label_file` names.

    Each method returns the first path at which the image exists, or else the path to report as missing.
    """

    image_dir: Path
    label_file: Path

    @property
    def search_folders(self) -> tuple[Path, Path]:
        """`image_dir`, and its subfolder `images`, in which many tools export their images."""
        return self.image_dir, self.image_dir / "images"

    def find_exported(self, name: str, subset: str = "") -> Path:
        """Return the path of an image in `image_dir` or in its `images`, where docTR and CVAT put theirs.

        A CVAT project has a further folder for each `subset`, which is tried first.
        """
        path = as_posix_path(name)
        return first_existing_file(
            [folder / subfolder / path for subfolder in (subset, "") for folder in self.search_folders]
        )

    def find_paddle(self, name: str) -> Path:
        """Return the local path of an image that a PaddleOCR label file calls `name`.

        The tool PPOCRLabel writes each name as `folder/file`, and the folder may have been renamed since. So
        `file` alone is tried too, but only if `folder` is the name of `image_dir`, or if PPOCRLabel saved the
        label file in `image_dir`.
        """
        path = as_posix_path(name)
        folder = self.image_dir.resolve()
        is_ppocrlabel_folder = (
            self.label_file.name.lower() in PPOCRLABEL_FILES and self.label_file.parent.resolve() == folder
        )
        if len(path.parts) == 2 and (is_ppocrlabel_folder or path.parts[0] == folder.name):
            return first_existing_file([self.image_dir / path, self.image_dir / path.name])
        return self.image_dir / path

    def find_label_studio(self, name: str) -> Path:
        """Return the local path of an image, given its path on a Label Studio server.

        The longest trailing part of that path that exists locally is used. An uploaded image is also found
        under the name that it had before the upload. Raise a ValueError if several local files match that
        name.
        """
        parts = as_posix_path(name).parts[-MAX_PATH_PARTS:]
        is_upload = "upload" in parts
        original_name = UPLOAD_PREFIX.sub("", parts[-1]) if is_upload else parts[-1]
        path_ends = [Path(*parts[start:]) for start in range(len(parts))]
        candidates = [folder / path_end for path_end in path_ends for folder in self.search_folders]
        if is_upload and not any(map(isfile, candidates)):
            candidates = self.files_by_upload_name.get(original_name, [])
            if len(candidates) > 1:
                raise ValueError(
                    f"{name} may be {candidates[0]} or {candidates[1]}; give it the name {parts[-1]}"
                )
        return next(filter(isfile, candidates), self.image_dir / original_name)

    @cached_property
    def files_by_upload_name(self) -> dict[str, list[Path]]:
        """The local files, by the name that Label Studio gives an upload: without most punctuation."""
        files = defaultdict(list)
        for folder in filter(Path.is_dir, self.search_folders):
            for file in visible_files(folder):
                upload_name = re.sub(r"[^-\w.]", "", file.name.strip().replace(" ", "_"))
                files[upload_name].append(file)
        return files


def as_posix_path(name: str) -> PurePosixPath:
    """Return a name from a label file as a path, converting any Windows backslashes to slashes."""
    return PurePosixPath(name.replace("\\", "/"))


def first_existing_file(candidates: list[Path]) -> Path:
    """Return the first of the paths that is a file, or `candidates[0]` if none is."""
    return next(filter(isfile, candidates), candidates[0])
