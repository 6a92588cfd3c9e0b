"""Reading a folder in which each image of a line has its text in a file beside it."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from data.files.encodings import read_text
from data.files.images import images_in, visible_files
from data.recognition.list_rows import Entry

log = logging.getLogger("labrig")

TRUTH_SUFFIX = ".gt.txt"
# OCRopus and Calamari mark each version of a line's image, as in `a.bin.png`. The one that comes first here
# is read, since grey pixels tell a recogniser more than black and white ones.
VERSIONS = ("", ".nrm", ".raw", ".dew", ".bin")
VERSIONED_STEM = re.compile(f"(.+?)({'|'.join(map(re.escape, VERSIONS))})")


def read_texts_beside_images(folder: Path, encoding: str, problems: list[str]) -> list[Entry]:
    """Return each image in a folder with the text from its `<stem>.gt.txt`, or else from its `<stem>.txt`.

    A message is added to `problems` for an image that has neither, for a text of several lines, and for two
    images that take one text. A `.gt.txt` without an image gives an entry whose image is missing.
    """
    files = visible_files(folder)
    files_by_name = {file.name.lower(): file for file in files} | {file.name: file for file in files}
    images_by_text_file: dict[Path, list[Path]] = defaultdict(list)
    for image in images_in(folder):
        line_name, _ = split_version(image)
        names = [stem + suffix for suffix in (TRUTH_SUFFIX, ".txt") for stem in (image.stem, line_name)]
        known_names = [form for name in names for form in (name, name.lower()) if form in files_by_name]
        if known_names:
            images_by_text_file[files_by_name[known_names[0]]].append(image)
        else:
            problems.append(f"{image} has no {line_name}.gt.txt; add it, or name a list in `annotations`")
    entries = []
    for text_file, images in images_by_text_file.items():
        text = read_text(text_file, encoding).strip()
        if "\n" in text:
            problems.append(f"{text_file} has several lines; labels of whole pages go in CroppedLines")
        images_by_version = {split_version(image)[1]: image for image in images}
        if len(images_by_version) < len(images):
            image_names = " and ".join(image.name for image in images)
            problems.append(f"{image_names} take the same {text_file}; rename the images, or remove copies")
        entries.append(
            Entry(images_by_version[min(images_by_version, key=VERSIONS.index)].name, text, str(text_file))
        )
    # A second version would be a second sample, which a split could put on the other side.
    if repeated_count := sum(len(images) > 1 for images in images_by_text_file.values()):
        log.info(
            f"{repeated_count} lines in {folder} have several images, such as .nrm and .bin; one is read"
        )
    for file in files:
        if file.name.lower().endswith(TRUTH_SUFFIX) and file not in images_by_text_file:
            image_name = file.name[: -len(TRUTH_SUFFIX)] + ".png"
            entries.append(Entry(image_name, read_text(file, encoding).strip(), str(file)))
    return entries


def split_version(image: Path) -> tuple[str, str]:
    """Return the name of an image's line and its mark in VERSIONS, such as ("a", ".bin") for `a.bin.png`."""
    match = VERSIONED_STEM.fullmatch(image.stem)
    return (match[1], match[2]) if match else (image.stem, "")
