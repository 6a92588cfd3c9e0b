"""Finding the label file of each image, in the formats that have a file for each."""

from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from data.detection.formats.names import LabelFormat, label_file_patterns
from data.files.images import visible_files


class FilePair(NamedTuple):
    """An image and its label file."""

    image: Path
    label_file: Path


def default_label_dir(image_dir: Path, label_suffixes: Set[str]) -> Path:
    """Return the folder of the label files, for a dataset that names only its `image_dir`.

    That is `image_dir` itself, unless it has no file with any of `label_suffixes` and YOLO's folder exists:
    the same path with its last `images` replaced by `labels`.
    """
    parts = image_dir.absolute().parts
    if "images" not in parts:
        return image_dir
    if any(file.suffix.lower() in label_suffixes for file in visible_files(image_dir)):
        return image_dir
    last_index = len(parts) - 1 - parts[::-1].index("images")
    yolo_dir = Path(*parts[:last_index], "labels", *parts[last_index + 1 :])
    return yolo_dir if yolo_dir.is_dir() else image_dir


def pair_with_label_files(
    images: list[Path], label_dir: Path, label_format: LabelFormat | None, problems: list[str]
) -> tuple[list[FilePair], list[Path]]:
    """Return the (image, label file) pairs found in `label_dir`, and the images without a label file.

    A label file has one of the usual names for `label_format`, in any letter case. A message is added to
    `problems` for a label file that matches several images.
    """
    files = visible_files(label_dir)
    files_by_name = {file.name.lower(): file for file in files} | {file.name: file for file in files}
    pattern_groups = label_file_patterns(label_format)
    pairs = []
    unlabelled_images = []
    for image in images:
        if label_file := find_label_file(image, files_by_name, pattern_groups):
            pairs.append(FilePair(image, label_file))
        else:
            unlabelled_images.append(image)
    problems += describe_shared_labels(pairs)
    return pairs, unlabelled_images


def find_label_file(
    image: Path, files_by_name: dict[str, Path], pattern_groups: list[tuple[str, ...]]
) -> Path | None:
    """Return the image's label file: the first that matches a pattern such as `gt_{stem}.txt`, or None.

    `files_by_name` has each file under both its exact and its lower-case name. Within a group of patterns,
    all the exact names are tried first.
    """
    for patterns in pattern_groups:
        names = label_names_for(image, patterns)
        for name in [*names, *map(str.lower, names)]:
            if name in files_by_name:
                return files_by_name[name]
    return None


def label_names_for(image: Path, patterns: tuple[str, ...]) -> list[str]:
    """Return the file names that patterns such as `gt_{stem}.txt` give for an image."""
    return [pattern.format(name=image.name, stem=image.stem) for pattern in patterns]


def describe_shared_labels(pairs: list[FilePair]) -> list[str]:
    """Return a message for each label file of several images, as `a.txt` is of `a.jpg` and `a.png`."""
    images_by_label_file: dict[Path, set[Path]] = defaultdict(set)
    for image, label_file in pairs:
        images_by_label_file[label_file].add(image)
    clashes = []
    for label_file, images in images_by_label_file.items():
        if len(images) > 1:
            names = " and ".join(map(str, sorted(images)))
            quantifier = "both" if len(images) == 2 else "all"
            clashes.append(f"{names} {quantifier} take {label_file}; rename the images, or remove copies")
    return clashes
