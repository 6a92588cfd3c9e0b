"""Running a detector over image files."""

import glob
import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError, naming
from concern.files import UniqueNames, make_folder
from concern.imaging.pictures import PictureFolder
from data.images import IMAGE_SUFFIXES, images_in
from experiment.detection.detector import Region
from experiment.detection.predictor import Predictor
from experiment.run.console import progress_bar
from structure.detection.representer import result_rows
from structure.detection.visualizer import COLOURS

log = logging.getLogger("labrig")


def find_images(words: Sequence[str]) -> list[Path]:
    """Each word is a file, a folder or a pattern."""
    images: list[Path] = []
    for word in map(os.path.expanduser, words):
        if (path := Path(word)).is_file() or not (path.is_dir() or glob.has_magic(word)):
            images.append(path)  # if it is missing, that is told with the other failures
            continue
        files = images_in(path) if path.is_dir() else map(Path, sorted(glob.glob(word, recursive=True)))  # noqa: PTH207
        if not (found := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
            raise InputError(f"there are no images in {word}")
        images += found
    return list(dict.fromkeys(images))


def predict_files(
    predictor: Predictor,
    images: list[Path],
    folder: Path,
    as_json: bool,
    overlays: bool,
) -> list[str]:
    """Write each image's results as soon as it is done. Returns why any could not be read.

    While the model has one image, a thread reads the next, and another finishes the one before.
    """
    names, saved_pictures = UniqueNames(), PictureFolder(folder)
    failures: list[str] = []

    def finish(path: Path, image: np.ndarray, found: list[Region]) -> None:
        regions, scores = [one.points for one in found], [one.score for one in found]
        file = make_folder(folder, "--result-dir") / names(f"res_{path.stem}", ".json" if as_json else ".txt")
        if not file.stem.endswith(path.stem):
            log.warning(f"the results of {path} are in {file.name}, as another image has its name")
        text = json_result(path, image, regions, scores) if as_json else result_rows(regions, scores)
        file.write_text(text, encoding="utf-8")
        if overlays:
            saved_pictures.add({file.stem: outlined(image, regions)})

    with (
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
        progress_bar(len(images), "", "image") as bar,
    ):
        loads = (reader.submit(predictor.pixels_of, path) for path in images)
        finishing = None
        for path, (loading, _) in zip(images, pairwise(chain(loads, [None])), strict=True):
            assert loading
            bar.update()
            try:
                image = loading.result()
                with naming(path):
                    (found,) = predictor.find([image], [str(path)])
            except InputError as error:
                failures.append(str(error))
                continue
            if finishing:
                finishing.result()
            finishing = writer.submit(finish, path, image, found)
        if finishing:
            finishing.result()
    return failures


def outlined(image: np.ndarray, regions: list[np.ndarray]) -> np.ndarray:
    outlines, thickness = [region.astype(np.int32) for region in regions], max(2, max(image.shape) // 600)
    return cv2.polylines(image, outlines, True, COLOURS["matched"], thickness, cv2.LINE_AA)


def json_result(path: Path, image: np.ndarray, regions: list[np.ndarray], scores: list[float]) -> str:
    found = [
        {"points": one.tolist(), "score": round(score, 4)} for one, score in zip(regions, scores, strict=True)
    ]
    return (
        json.dumps({"image": str(path), "width": image.shape[1], "height": image.shape[0], "regions": found})
        + "\n"
    )
