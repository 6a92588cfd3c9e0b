"""Pre-labels for PPOCRLabel: a folder of images, with a line of labels for each.

That tool keeps a model's labels in Cache.cach. It rewrites Label.txt with only the images that a person has
checked, so pre-labels that were there alone would be lost when it first closes.
"""

import json
import re
from pathlib import Path

from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.images import save_image
from experiment.tasks.documents.outputs.writer import PageResult, Writer

CACHE, LABELS, STATES = "Cache.cach", "Label.txt", "fileState.txt"
JSON_WORDS = re.compile("true|false|null")


class PPOCRLabelWriter(Writer):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.labelled = {stem for name in (CACHE, LABELS) for stem in stems_in(folder / name)}

    def write(self, result: PageResult) -> None:
        if result.stem in self.labelled or not (image := save_image(result, self.folder)):
            self.kept.append(result.stem)
            return
        labels = ", ".join(
            f'{{"transcription": {quoted(printable(one.text))}, "points": {one.points.tolist()}, '
            '"difficult": false}'
            for one in result.regions
        )
        line = f"{self.folder.name}/{image}\t[{labels}]\n"
        append(self.folder / CACHE, line)
        if not (self.folder / STATES).exists():  # once the tool has opened the folder, Label.txt is its own
            append(self.folder / LABELS, line)


def quoted(text: str) -> str:
    """PPOCRLabel turns true, false and null into Python's words, even inside text. An escape hides them."""
    string = json.dumps(text, ensure_ascii=False)
    return JSON_WORDS.sub(lambda word: f"\\u{ord(word[0][0]):04x}{word[0][1:]}", string)


def stems_in(path: Path) -> set[str]:
    if not path.exists():
        return set()
    with path.open(encoding="utf-8", errors="replace") as lines:
        return {Path(line.partition("\t")[0]).stem for line in lines}


def append(path: Path, line: str) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        is_line_open = file.read(1) not in (b"", b"\n")  # as an editor may leave it
        file.write(b"\n" * is_line_open + line.encode())
