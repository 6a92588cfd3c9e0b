"""Running a detector over image files and documents."""

import json
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError
from concern.files import UniqueNames, make_folder, safe_name
from concern.imaging.crops import straightened
from data.pages import Page, pages_of
from experiment.detection.detector import Region
from experiment.detection.predictor import Predictor
from experiment.run.console import progress_bar
from structure.detection.representer import result_rows
from structure.detection.visualizer import COLOURS

log = logging.getLogger("labrig")

CROP_NAME = re.compile(r"\d{4,}\.png")
RESULT_NAME = re.compile(r"(res_.*?)(?:\.txt|\.json|\.png|_crops)")
LONGEST_STEM = 180  # bytes, which leaves room in a file's name for the page's number


@dataclass
class ResultFolder:
    """Writes each page's files."""

    folder: Path
    as_json: bool = False
    overlays: bool = False
    crops: bool = False
    names: UniqueNames = field(default_factory=UniqueNames)
    written: set[str] = field(default_factory=set)  # names in the folder

    def write(self, page: Page, image: np.ndarray, regions: list[Region]) -> None:
        file = self.noted(make_folder(self.folder, "--result-dir") / self.name_for(page))
        outlines = [one.points for one in regions]
        if self.crops:
            write_crops(self.noted(file.with_name(f"{file.stem}_crops")), image, outlines)
        if self.overlays:
            write_png(self.noted(file.with_suffix(".png")), outlined(image, outlines))
        rows = result_rows(outlines, [one.score for one in regions])
        file.write_text(json_result(page, image, regions) if self.as_json else rows, encoding="utf-8")

    def name_for(self, page: Page) -> str:
        stem = f"{short_stem(page.path)}_p{page.number}" if page.number else f"res_{page.path.stem}"
        name = self.names(stem, ".json" if self.as_json else ".txt")
        if not Path(name).stem.endswith(page.stem):
            log.warning(f"the results of {page} are in {name}, as another image has its name")
        return name

    def noted(self, path: Path) -> Path:
        self.written.add(path.name)
        return path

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


@dataclass
class Outcome:
    written: int = 0  # images and pages
    has_pdf: bool = False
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
                    outcome.has_pdf |= any(page.dpi for page in pages)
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
