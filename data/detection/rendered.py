"""A detection dataset that needs no files."""

from collections.abc import Sequence
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field, PositiveInt

from concern.imaging.geometry import rotation, transform, translation
from concern.roles import Process, Sample
from concern.seeding import generator
from data.dataset import ProcessedDataset
from data.detection.collation import collate
from data.detection.sheet import contact_sheet

FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX)
TEXT_HEIGHTS = (14, 32)
PIXELS_PER_TRY = 5000  # one word is tried for each such area; those that would collide are left out
PADDING = 2  # between the ink and its label, as people draw labels
GAP = 4  # between labels

PageSide = Annotated[int, Field(ge=64, le=4096)]


class RenderedWords(ProcessedDataset):
    """Made-up words, tilted, on coloured pages with stray lines and rings.

    Args:
        size: The number of pages.
        page_size: Their width and height.
        seed: Pages depend on this and their index alone; give validation another seed.
        processes: What each sample passes through, in order.
    """

    collate = staticmethod(collate)
    contact_sheet = staticmethod(contact_sheet)

    def __init__(
        self,
        size: PositiveInt,
        page_size: tuple[PageSide, PageSide] = (320, 320),
        seed: int = 0,
        processes: Sequence[Process] = (),
    ) -> None:
        super().__init__(processes)
        self.size = size
        self.page_size = page_size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def load(self, index: int) -> Sample:
        rng = generator("words", self.seed, index)
        dark = rng.random() < 0.3
        page = blank_page(*self.page_size, dark, rng)
        taken = np.zeros(page.shape[:2], dtype=bool)
        lines = []
        for _ in range(max(taken.size // PIXELS_PER_TRY, 1)):
            word = make_up_word(rng)
            ink, corners = render(word, rng)
            room = np.subtract(taken.shape, ink.shape)
            if room.min() < 0:
                continue
            top, left = rng.integers(room + 1)
            place = np.s_[top : top + ink.shape[0], left : left + ink.shape[1]]
            if not taken[place].any():
                taken[place] = True
                page[place] = page[place] + ink[..., None] / 255 * (colour(not dark, rng) - page[place])
                lines.append({"poly": np.add(corners, (left, top)), "text": word})
        name = f"words_{self.seed}_{index}.png"
        return {"image": page, "filename": name, "data_id": name, "lines": lines}


def colour(dark: bool, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(0, 95, 3) if dark else rng.uniform(160, 255, 3)


def blank_page(width: int, height: int, dark: bool, rng: np.random.Generator) -> np.ndarray:
    patches = np.array([colour(dark, rng) for _ in range(9)], dtype=np.uint8).reshape(3, 3, 3)
    page = cv2.resize(patches, (width, height))
    for _ in range(rng.integers(1, 4)):
        start, end, centre = rng.integers((width, height), size=(3, 2)).tolist()
        shade = rng.uniform(60, 200, 3).tolist()
        cv2.line(page, start, end, shade, int(rng.integers(1, 3)), cv2.LINE_AA)
        cv2.circle(page, centre, int(rng.integers(8, 60)), shade, 1, cv2.LINE_AA)
    return page


def make_up_word(rng: np.random.Generator) -> str:
    if rng.random() < 0.15:
        return str(rng.integers(100, 100_000))
    alphabets = ("bcdfghklmnprstvz", "aeiou")
    letters = [alphabets[position % 2] for position in range(rng.integers(3, 9))]
    word = "".join(choices[rng.integers(len(choices))] for choices in letters)
    return (word, word.title(), word.upper())[rng.integers(3)]


def render(word: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The ink of a tilted word, from 0 to 255, and the corners of its label."""
    font, thickness = FONTS[rng.integers(len(FONTS))], int(rng.integers(1, 3))
    scale = cv2.getFontScaleFromHeight(font, int(rng.integers(*TEXT_HEIGHTS)), thickness)
    (width, height), _ = cv2.getTextSize(word, font, scale, thickness)
    ink = np.zeros((3 * height, width + 2 * height), dtype=np.uint8)
    cv2.putText(ink, word, (height, 2 * height), font, scale, (255,), thickness, cv2.LINE_AA)
    left, top, width, height = np.add(cv2.boundingRect(ink), (-PADDING, -PADDING, 2 * PADDING, 2 * PADDING))
    box = np.array([[0, 0], [width, 0], [width, height], [0, height]]) + np.array([left, top])
    tilt = rotation(rng.uniform(-15, 15))
    matrix = translation(*(GAP - transform(box, tilt).min(axis=0))) @ tilt
    corners = transform(box, matrix)
    size = (corners.max(axis=0) + GAP).astype(int).tolist()
    return cv2.warpAffine(ink, matrix[:2], size), corners
