"""Pre-labels for PPOCRLabel: a folder of images, with a line of labels for each.

That tool keeps a model's labels in Cache.cach. It rewrites Label.txt with only the images that a person has
checked, so pre-labels stored only in Label.txt would be lost when the tool first closes.
"""

import json
import os
import re
from collections import deque
from pathlib import Path

from concern.files import append_bytes, write_bytes
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.images import save_image
from experiment.tasks.documents.outputs.writer import PageResult, Writer

CACHE, LABELS, STATES = "Cache.cach", "Label.txt", "fileState.txt"
JSON_WORDS = re.compile("true|false|null")


class PPOCRLabelWriter(Writer):
    """Adds each page that the folder has no labels for yet, as an image and a line of labels."""

    def __init__(self, folder: Path) -> None:
        """Record which images have labels in the folder already, so that those are not overwritten."""
        super().__init__(folder)
        for name in (CACHE, LABELS):
            drop_cut_line(folder / name)
        self.labelled_stems = {stem for name in (CACHE, LABELS) for stem in stems_in(folder / name)}
        if not (folder / STATES).exists():
            self.complete_labels()

    def complete_labels(self) -> None:
        """Add the cache's last line to Label.txt, if a command ended after it wrote the line to the cache."""
        line = last_line(self.folder / CACHE).decode(errors="replace")
        if line.strip() and stem_of(line) not in stems_in(self.folder / LABELS):
            append_line(self.folder / LABELS, line.rstrip("\n") + "\n")

    def write(self, result: PageResult) -> None:
        if result.stem in self.labelled_stems or not (image := save_image(result, self.folder)):
            self.skipped_pages.append(result.stem)
            return
        labels = ", ".join(map(label_json, result.regions))
        line = f"{self.folder.name}/{image}\t[{labels}]\n"
        append_line(self.folder / CACHE, line)
        # Once PPOCRLabel has opened the folder, it manages Label.txt itself.
        if not (self.folder / STATES).exists():
            append_line(self.folder / LABELS, line)


def label_json(region: Region) -> str:
    """Return one region as a JSON object in PPOCRLabel's layout."""
    text = as_json_string(printable(region.text))
    return f'{{"transcription": {text}, "points": {region.points.tolist()}, "difficult": false}}'


def as_json_string(text: str) -> str:
    """Return `text` as a JSON string in which the first letter of each `true`, `false` and `null` is escaped.

    PPOCRLabel replaces those words with `True`, `False` and `None`, even inside a string.
    """
    string = json.dumps(text, ensure_ascii=False)
    return JSON_WORDS.sub(lambda word: f"\\u{ord(word[0][0]):04x}{word[0][1:]}", string)


def stems_in(path: Path) -> set[str]:
    """Return the stems of the images listed in a PPOCRLabel label file, which need not exist."""
    if not path.exists():
        return set()
    with path.open(encoding="utf-8", errors="replace") as lines:
        return set(map(stem_of, lines))


def stem_of(line: str) -> str:
    """Return the stem of the image that a line of a PPOCRLabel label file is about."""
    return Path(line.partition("\t")[0]).stem


def last_line(path: Path) -> bytes:
    """Return a file's last line, with any line break. The result is empty if there is no such file."""
    if not path.exists():
        return b""
    with path.open("rb") as lines:
        return b"".join(deque(lines, maxlen=1))


def drop_cut_line(path: Path) -> None:
    """Remove a label file's last line if a kill cut it short, so that its image is labelled again."""
    line = last_line(path)
    if not line.strip() or line.endswith(b"\n"):
        return
    try:
        json.loads(line.partition(b"\t")[2])
    except ValueError:
        write_bytes(path, path.read_bytes().removesuffix(line))


def append_line(path: Path, line: str) -> None:
    """Append a line to a file. If the file's last line lacks its line break, add that first."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                line = f"\n{line}"
    append_bytes(path, line.encode())
