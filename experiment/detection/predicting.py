"""Running a detector over image files and documents."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError
from concern.files import UniqueNames, make_folder, safe_name
from data.images import images_in
from data.pages import DOCUMENT_SUFFIXES, Page, pages_of
from experiment.detection.detector import Region
from experiment.detection.documents.crops import straightened
from experiment.detection.predictor import Predictor
from experiment.run.console import progress_bar
from structure.detection.representer import result_rows
from structure.detection.visualizer import COLOURS

log = logging.getLogger("labrig")

CROP_NAME = re.compile(r"\d{4,}\.png")
LONGEST_STEM = 180  # bytes, which leaves room in a file's name for the page's number


def find_images(words: Sequence[str]) -> list[Path]:
    """Each word is a file, a folder or a pattern."""
    images: list[Path] = []
    for word in map(os.path.expanduser, words):
        if (path := Path(word)).is_file() or not (path.is_dir() or glob.has_magic(word)):
            images.append(path)  # if it is missing, that is told with the other failures
            continue
        if path.is_dir():
            files = images_in(path, DOCUMENT_SUFFIXES)
        else:
            files = [Path(name) for name in sorted(glob.glob(word, recursive=True))]  # noqa: PTH207
        if not (found := [file for file in files if file.suffix.lower() in DOCUMENT_SUFFIXES]):
            raise InputError(f"there are no images in {word}")
        images += found
    return list(dict.fromkeys(images))


@dataclass
class ResultFolder:
    """Writes each page's files."""

    folder: Path
    as_json: bool = False
    overlays: bool = False
    crops: bool = False
    names: UniqueNames = field(default_factory=UniqueNames)

    def write(self, page: Page, image: np.ndarray, regions: list[Region]) -> None:
        file = make_folder(self.folder, "--result-dir") / self.name_for(page)
        outlines = [one.points for one in regions]
        if self.crops:
            write_crops(file.with_name(f"{file.stem}_crops"), image, outlines)
        if self.overlays:
            write_png(file.with_suffix(".png"), outlined(image, outlines))
        rows = result_rows(outlines, [one.score for one in regions])
        file.write_text(json_result(page, image, regions) if self.as_json else rows, encoding="utf-8")

    def name_for(self, page: Page) -> str:
        stem = f"res_{page.path.stem}"
        if page.number:
            stem = safe_name(stem).encode()[:LONGEST_STEM].decode(errors="ignore") + f"_p{page.number}"
        name = self.names(stem, ".json" if self.as_json else ".txt")
        if not Path(name).stem.endswith(page.stem):
            log.warning(f"the results of {page} are in {name}, as another image has its name")
        return name


@dataclass
class Outcome:
    written: int = 0  # images and pages
    failures: list[str] = field(default_factory=list)


def predict_files(predictor: Predictor, files: list[Path], results: ResultFolder) -> Outcome:
    """Write each page's results as soon as it is done.

    While the model has one page, a thread reads the next, and another writes the one before.
    """
    outcome = Outcome()
    with (
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
        progress_bar(len(files), "", "image") as bar,
    ):

        def all_pages() -> Iterator[Page]:
            for path in files:
                try:
                    pages = pages_of(path, predictor.orientation, predictor.dpi)
                except InputError as error:
                    outcome.failures.append(str(error))
                    bar.update()
                else:
                    bar.total = (bar.total or 0) + len(pages) - 1
                    yield from pages

        loads = ((page, reader.submit(page.read)) for page in all_pages())
        writing = None
        for load, _ in pairwise(chain(loads, [None])):
            assert load
            page, loading = load
            bar.update()
            try:
                image = loading.result()
                regions = predictor.find_on(page, image)
            except InputError as error:
                outcome.failures.append(str(error))
                continue
            if writing:
                writing.result()
            writing = writer.submit(results.write, page, image, regions)
            outcome.written += 1
        if writing:
            writing.result()
    return outcome


def write_crops(folder: Path, image: np.ndarray, outlines: list[np.ndarray]) -> None:
    """Each is named after its row, from 1. Those of an earlier run go, as they would match no row."""
    for old in make_folder(folder, "--result-dir").iterdir():
        if CROP_NAME.fullmatch(old.name):
            old.unlink()
    for row, outline in enumerate(outlines, 1):
        write_png(folder / f"{row:04}.png", straightened(image, outline))


def write_png(path: Path, image: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())  # imwrite fails silently


def outlined(image: np.ndarray, regions: list[np.ndarray]) -> np.ndarray:
    """This draws on `image` itself."""
    outlines, thickness = [region.astype(np.int32) for region in regions], max(2, max(image.shape) // 600)
    return cv2.polylines(image, outlines, True, COLOURS["matched"], thickness, cv2.LINE_AA)


def json_result(page: Page, image: np.ndarray, regions: list[Region]) -> str:
    place = {key: value for key, value in (("page", page.number), ("dpi", page.dpi)) if value}
    size = {"width": image.shape[1], "height": image.shape[0]}
    found = [{"points": one.points.tolist(), "score": round(one.score, 4)} for one in regions]
    return json.dumps({"image": str(page.path), **place, **size, "regions": found}) + "\n"
