"""The folder of results: the names of each page's files, and the formats that write them."""

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from concern.errors import InputError
from concern.files import UniqueNames, make_folder, safe_name
from data.files.pages import Page
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs import FORMATS
from experiment.tasks.documents.outputs.alto import AltoWriter
from experiment.tasks.documents.outputs.hocr import HocrWriter
from experiment.tasks.documents.outputs.label_studio import LabelStudioWriter
from experiment.tasks.documents.outputs.labelme import LabelMeWriter
from experiment.tasks.documents.outputs.ppocrlabel import PPOCRLabelWriter
from experiment.tasks.documents.outputs.records import as_json, as_rows
from experiment.tasks.documents.outputs.text import TextWriter
from experiment.tasks.documents.outputs.writer import PageResult, Writer
from experiment.tasks.documents.turning import crop_of
from structure.detection.visualizer import COLOURS

log = logging.getLogger("labrig")

WRITERS: dict[str, type[Writer]] = {
    "text": TextWriter,
    "hocr": HocrWriter,
    "alto": AltoWriter,
    "label-studio": LabelStudioWriter,
    "labelme": LabelMeWriter,
    "ppocrlabel": PPOCRLabelWriter,
}
CROP_NAME = re.compile(r"\d{4,}\.png")
RESULT_NAME = re.compile(r"(res_.*?)(?:\.txt|\.json|\.png|_crops)")
LONGEST_STEM = 180  # bytes, which leaves room in a file's name for the page's number


def formats_in(flags: Sequence[str], has_text: bool) -> list[str]:
    """The formats that the values of `--format` name; by default, rows."""
    names = [name.strip().lower() for flag in flags for name in flag.split(",")]
    for name in names:
        if name not in FORMATS:
            raise InputError(f"--format takes {', '.join(FORMATS)}, with commas between them; not `{name}`")
    if "text" in names and not has_text:
        raise InputError("--format text needs a model that reads the text; name one with --recognizer")
    return list(dict.fromkeys(names)) or ["rows"]


class ResultFolder:
    """Writes each page's files. Those of a whole document are complete when its `with` block ends."""

    def __init__(
        self,
        folder: Path,
        formats: Collection[str],
        *,
        has_text: bool = False,
        overlays: bool = False,
        crops: bool = False,
    ) -> None:
        self.folder, self.formats = folder, formats
        self.has_text, self.overlays, self.crops = has_text, overlays, crops
        self.writers = [WRITERS[name](folder / name) for name in formats if name in WRITERS]
        self.page_names, self.document_names = UniqueNames(), UniqueNames()
        self.written: set[str] = set()  # names in the folder
        self.last: Page | None = None
        self.document = ""
        self.open_files = ExitStack()

    def __enter__(self) -> Self:
        for writer in self.writers:
            self.open_files.enter_context(writer.open_files)
        return self

    def __exit__(self, *error: Any) -> None:
        self.open_files.__exit__(*error)

    def write(self, page: Page, image: np.ndarray, regions: list[Region]) -> None:
        make_folder(self.folder, "--result-dir")
        name = self.name_for(page)
        result = PageResult(page, image, regions, label_stem(name), self.document_of(page))
        for writer in self.writers:
            make_folder(writer.folder, "--result-dir")
            writer.write(result)
        if self.crops:
            write_crops(self.noted(f"{name}_crops"), image, regions)
        if self.overlays:
            write_png(self.noted(f"{name}.png"), outlined(image, regions))
        if "rows" in self.formats:
            self.noted(f"{name}.txt").write_text(as_rows(regions, self.has_text), "utf-8")
        if "json" in self.formats:  # a byte of the path that is not UTF-8 becomes one of JSON's escapes
            self.noted(f"{name}.json").write_text(as_json(result, self.has_text), "utf-8", "backslashreplace")

    def name_for(self, page: Page) -> str:
        stem = f"{short_stem(page.path)}_p{page.number}" if page.number else f"res_{page.path.stem}"
        name = self.page_names(stem, "")
        if not name.endswith(page.stem):
            reason = (
                "its name does not suit every system"
                if name == safe_name(stem)
                else "another image has its name"
            )
            log.warning(f"the results of {page} are in {name}{self.suffix}, as {reason}")
        return name

    @property
    def suffix(self) -> str:
        return ".txt" if "rows" in self.formats else ".json" if "json" in self.formats else ".*"

    def document_of(self, page: Page) -> str:
        last, self.last = self.last, page
        if not (last and last.path == page.path and (last.number or 1) < (page.number or 1)):
            name = self.document_names(short_stem(page.path), "")
            self.document = name.removeprefix("res_")
            if name != short_stem(page.path) and {"text", "hocr"} & set(self.formats):
                log.warning(f"the text of {page.path} is in {name}.*, as another file has its name")
        return self.document

    def noted(self, name: str) -> Path:
        self.written.add(name)
        return self.folder / name

    def left_over(self, files: list[Path]) -> list[str]:
        """What an earlier run wrote for files of these names, and this one did not replace."""
        stems = set(map(short_stem, files))
        return [
            entry.name
            for entry in sorted(self.folder.glob("res_*"))
            if entry.name not in self.written
            and (found := RESULT_NAME.fullmatch(entry.name))
            and stems & {found[1], re.sub(r"_p\d+$", "", found[1])}
        ]


def short_stem(path: Path) -> str:
    return safe_name(f"res_{path.stem}").encode()[:LONGEST_STEM].decode(errors="ignore")


def label_stem(name: str) -> str:
    """Labels have their image's name. One that starts with a dot or a space would not be read back."""
    return re.sub(r"^res_(?![.\s])", "", name)


def write_crops(folder: Path, image: np.ndarray, regions: list[Region]) -> None:
    """Each is named after its row, from 1. Those of an earlier run go, as they would match no row."""
    for old in make_folder(folder, "--result-dir").iterdir():
        if CROP_NAME.fullmatch(old.name):
            old.unlink()
    for row, region in enumerate(regions, 1):
        write_png(folder / f"{row:04}.png", crop_of(image, region))


def write_png(path: Path, image: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())  # imwrite fails silently


def outlined(image: np.ndarray, regions: list[Region]) -> np.ndarray:
    """This draws on `image` itself."""
    outlines, thickness = [one.points.astype(np.int32) for one in regions], max(2, max(image.shape) // 600)
    return cv2.polylines(image, outlines, True, COLOURS["matched"], thickness, cv2.LINE_AA)
