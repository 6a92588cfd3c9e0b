"""Lines that are cut from the images of a detection dataset."""

import logging
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import Field

from concern.errors import InputError
from concern.imaging.crops import straightened
from concern.imaging.geometry import clockwise
from concern.imaging.lines import clean_text, grey_of, prepared_width, resized
from concern.roles import Dataset, Process, Sample
from data.combined import innermost
from data.processes.running import run_processes
from data.recognition.dataset import NO_TEXT, Height, LineDataset

log = logging.getLogger("labrig")

TALLEST = 1.5  # times `height`: a crop that will be resampled again keeps more pixels


class CroppedLines(LineDataset):
    """The labelled regions of a detection dataset, straightened. They are cut once, and kept in memory.

    Args:
        dataset: Any detection dataset with text, or a split or a join of some. Its `processes` are not run.
        jitter: The most that each side of a box moves outwards, as a fraction of its height. It moves inwards
            by half of that. This prepares a recogniser for a detector's boxes.
        height: Of a line in a batch.
        processes: What each sample passes through, in order.
    """

    def __init__(
        self,
        dataset: Dataset,
        jitter: Annotated[float, Field(ge=0, le=0.5)] = 0,
        height: Height = 32,
        processes: Sequence[Process] = (),
    ) -> None:
        self.jitter = jitter
        self.crops: list[np.ndarray] = []
        self.margins: list[np.ndarray] = []  # in pixels, across and down
        texts, names, widths, without_text = [], [], [], 0
        for page in pages_of(dataset):
            outlines = in_text_order(page["lines"])
            for number, (line, outline) in enumerate(zip(page["lines"], outlines, strict=True), 1):
                if (text := clean_text(line["text"])) in NO_TEXT:
                    without_text += not text
                    continue
                texts.append(text)
                names.append(f"{page['filename']} (region {number})")
                widths.append(self.cut(page["image"], outline, height))
        if not texts:
            raise InputError("no region of the dataset has a text; recognition needs transcribed labels")
        if without_text:
            log.warning(f"{without_text} regions have no text, and are left out of the lines")
        super().__init__(texts, names, widths, height, processes)

    def cut(self, image: np.ndarray, outline: np.ndarray, height: int) -> int:
        """Keeps the region's crop, and gives its width in a batch."""
        crop = grey_of(straightened(image, outline))
        width, margins = prepared_width(crop.shape[0], crop.shape[1], height), np.zeros(2)
        if self.jitter and len(outline) == 4:
            scale = min(TALLEST * height / len(crop), 1)
            shares = self.jitter * len(crop) / np.array(crop.shape[::-1])
            crop = grey_of(straightened(image, grown(outline, shares)))
            crop = resized(crop, *(max(round(side * scale), 1) for side in crop.shape[::-1]))
            margins = shares / (1 + 2 * shares) * crop.shape[::-1]
        elif len(crop) > height:
            crop = resized(crop, width, height)
        self.crops.append(crop)
        self.margins.append(margins)
        return width

    def load(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        crop, margins = self.crops[index], self.margins[index]
        cuts = np.tile(margins, 2) * (1 if rng is None else rng.triangular(0, 1, 1.5, 4))
        left, top, right, bottom = cuts.round().astype(int)
        inner = crop[top : len(crop) - bottom, left : crop.shape[1] - right]
        return self.sample(index, cv2.cvtColor(inner if inner.size else crop, cv2.COLOR_GRAY2BGR))

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        return run_processes(self.processes, self.load(index, rng), rng)


def pages_of(dataset: Any) -> Iterator[Sample]:
    for index in range(len(dataset)):
        inner, place = innermost(dataset, index)
        page = inner.load(place) if hasattr(inner, "load") else inner[place]
        if not (isinstance(page, dict) and page.keys() >= {"image", "lines"}):
            raise InputError(f"CroppedLines needs a detection dataset, which {type(inner).__name__} is not")
        yield {"filename": f"image {index}"} | page


def grown(corners: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """By these shares of the box's own width and height, on each side."""
    top, bottom = corners[1] - corners[0], corners[2] - corners[3]
    left, right = corners[3] - corners[0], corners[2] - corners[1]
    return (
        corners
        + shares[0] * np.array([-top, top, bottom, -bottom])
        + shares[1] * np.array([-left, -right, right, left])
    )


def in_text_order(regions: list[dict[str, Any]]) -> list[np.ndarray]:
    """Boxes as clockwise from their text's top left. People and tools start at any corner, and go either way.

    A long box that is given clockwise along its length says which way its text runs. Others follow the most.
    """
    outlines = [np.asarray(region["poly"], np.float32).reshape(-1, 2) for region in regions]
    # The box of a narrow character or two is long too, but across its text.
    are_lengthwise = [
        len(region["text"]) > 2 and runs_lengthwise(outline)
        for region, outline in zip(regions, outlines, strict=True)
    ]
    votes = [outline[1] - outline[0] for outline in compress(outlines, are_lengthwise)]
    way = np.sum(votes, axis=0) if votes else np.array([1, 0])
    ordered = []
    for outline, is_lengthwise in zip(outlines, are_lengthwise, strict=True):
        if len(outline) == 4 and not (is_lengthwise and cosine(outline[1] - outline[0], way) > -0.7):
            ring = outline if cv2.isContourConvex(outline) else clockwise(outline[None])[0]
            ring = ring if cv2.contourArea(ring, oriented=True) > 0 else ring[::-1]
            first = np.argmax([cosine(side, way) for side in np.roll(ring, -1, axis=0) - ring])
            outline = np.roll(ring, -first, axis=0)
        ordered.append(outline)
    return ordered


def runs_lengthwise(outline: np.ndarray) -> bool:
    if len(outline) != 4 or cv2.contourArea(outline, oriented=True) <= 0 or not cv2.isContourConvex(outline):
        return False
    return bool(np.linalg.norm(outline[1] - outline[0]) > 2 * np.linalg.norm(outline[2] - outline[1]))


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-9))
