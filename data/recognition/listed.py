"""Lines that are image files already."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeInt

from concern.config.slots import Objection
from concern.errors import InputError, raise_together
from concern.imaging.lines import clean_text, prepared_width
from concern.roles import Process, Sample
from data.files.encodings import python_encoding, read_text
from data.files.images import images_in, read_header, read_image, skip_or_refuse, visible_files
from data.recognition.dataset import NO_TEXT, Height, LineDataset
from data.recognition.lists import Entry, read_list

log = logging.getLogger("labrig")


class ListedLines(LineDataset):
    """Images of single lines, with their texts in one list or in a file beside each.

    Args:
        annotations: A list of images' names and their texts: rows of plain text, CSV, JSON or JSON Lines.
        image_dir: The folder that those names start from; by default the list's. Without a list, each image
            in it has its text in `<stem>.gt.txt` or `<stem>.txt`.
        encoding: Of the texts' files.
        skip_unreadable: Leave out up to this many missing or damaged images.
        height: Of a line in a batch.
        processes: What each sample passes through, in order.
    """

    def __init__(
        self,
        annotations: Path | None = None,
        image_dir: Path | None = None,
        encoding: Annotated[str, AfterValidator(python_encoding)] = "utf-8",
        skip_unreadable: NonNegativeInt = 0,
        height: Height = 32,
        processes: Sequence[Process] = (),
    ) -> None:
        folder = image_dir or (annotations.parent if annotations else Path())
        problems: list[str] = []
        read = read_list if annotations else read_folder
        entries = read(annotations or folder, python_encoding(encoding), problems)
        texts, names, widths, unreadable, without_text = [], [], [], [], []
        for entry in entries:
            if (text := clean_text(entry.text)) in NO_TEXT:
                without_text += [] if text else [entry.place]
                continue
            path = folder / entry.name.replace("\\", "/")
            try:
                size = read_header(path).size("upright")
            except InputError as error:
                unreadable.append(f"{entry.place}: {error}")
                continue
            texts.append(text)
            names.append(str(path))
            widths.append(prepared_width(*size[::-1], height))
        raise_together("the dataset has problems:", problems + skip_or_refuse(unreadable, skip_unreadable))
        if not texts:
            raise InputError(f"{annotations or folder} has no image with a text")
        if without_text:
            log.warning(f"{len(without_text)} images have no text and are left out; see {without_text[0]}")
        super().__init__(texts, names, widths, height, processes)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if not (arguments.get("annotations") or arguments.get("image_dir")):
            yield Objection(None, "no images are named", "give `annotations` or `image_dir`")

    def load(self, index: int) -> Sample:
        return self.sample(index, read_image(Path(self.names[index]), "upright"))


def read_folder(folder: Path, encoding: str, problems: list[str]) -> list[Entry]:
    files = {file.name.lower(): file for file in visible_files(folder)}
    entries = []
    for image in images_in(folder):
        stem = image.stem.lower()
        if file := files.get(f"{stem}.gt.txt") or files.get(f"{stem}.txt"):
            text = read_text(file, encoding).strip()
            if "\n" in text:
                problems.append(f"{file} has several lines; labels of whole pages go in CroppedLines")
            entries.append(Entry(image.name, text, str(file)))
        else:
            problems.append(f"{image} has no {image.stem}.gt.txt; add it, or name a list in `annotations`")
    return entries
