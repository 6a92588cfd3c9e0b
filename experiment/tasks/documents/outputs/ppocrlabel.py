"""Pre-labels for PPOCRLabel: a folder of images, with a line of labels for each.

That tool keeps a model's labels in Cache.cach. It rewrites Label.txt with only the images that a person has
checked, so pre-labels stored only in Label.txt would be lost when the tool first closes.
"""

import json
import re
from pathlib import Path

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
        self.labelled_stems = {stem for name in (CACHE, LABELS) for stem in stems_in(folder / name)}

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
        return {Path(line.partition("\t")[0]).stem for line in lines}


def append_line(path: Path, line: str) -> None:
    """Append a line to a file. If the file's last line lacks its line break, add that first."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            line = f"\n{line}"
        file.write(line.encode())
