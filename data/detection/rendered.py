"""A detection dataset that renders synthetic pages, and so needs no files."""

from collections.abc import Sequence
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import Field, PositiveInt

from concern.imaging.geometry import rotation, transform, translation
from concern.roles import Process, Sample
from concern.seeding import derive_seed, generator
from data.dataset import ProcessedDataset
from data.dataset_interface import GeneratedDataset
from data.detection.collation import collate
from data.detection.sheet import contact_sheet

FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX)
TEXT_HEIGHTS = (14, 32)
PIXELS_PER_TRY = 5000  # One word is tried per this many pixels of a page, and dropped if it would overlap.
PADDING = 2  # A label's box is this many pixels larger than its text on each side, like a hand-drawn box.
GAP = 4  # Each label has at least this many free pixels around it.
CONSONANTS, VOWELS = "bcdfghklmnprstvz", "aeiou"

PageSide = Annotated[int, Field(ge=64, le=4096)]


class RenderedWords(ProcessedDataset, GeneratedDataset):
    """Synthetic pages of random, tilted words on coloured backgrounds with stray lines and circles.

    Args:
        size: The number of pages.
        page_size: The width and height of a page.
        seed: A page depends only on this seed and its index. Validation with training's seed is refused.
        processes: The data processes that each sample passes through, in order.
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
        """Describe a synthetic dataset of `size` pages, each `page_size` (width, height) pixels."""
        super().__init__(processes)
        self.size = size
        self.page_size = page_size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def data_fingerprint(self) -> dict[str, Any]:
        """Return the values to hash to identify the data: each page's seed and index, and the page size."""
        pages = np.column_stack(
            [np.full(self.size, derive_seed("words", self.seed) >> 1), np.arange(self.size)]
        )
        return {"pages": pages, "width": self.page_size[0], "height": self.page_size[1]}

    def load(self, index: int) -> Sample:
        """Render a page with words at random positions, and return it with their labels in `lines`."""
        rng = generator("words", self.seed, index)
        is_dark = rng.random() < 0.3
        page = draw_background(*self.page_size, is_dark, rng)
        is_occupied = np.zeros(page.shape[:2], dtype=bool)
        lines = []
        for _ in range(max(is_occupied.size // PIXELS_PER_TRY, 1)):
            word = make_up_word(rng)
            ink, corners = render_word(word, rng)
            room = np.subtract(is_occupied.shape, ink.shape)
            if room.min() < 0:
                continue
            top, left = rng.integers(room + 1)
            window = np.s_[top : top + ink.shape[0], left : left + ink.shape[1]]
            if not is_occupied[window].any():
                is_occupied[window] = True
                ink_colour = random_colour(not is_dark, rng)
                page[window] = page[window] + ink[..., None] / 255 * (ink_colour - page[window])
                lines.append({"poly": np.add(corners, (left, top)), "text": word})
        name = f"words_{self.seed}_{index}.png"
        return {"image": page, "filename": name, "data_id": name, "lines": lines}


def random_colour(is_dark: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a random dark or light colour, as three floats from 0 to 255."""
    return rng.uniform(0, 95, 3) if is_dark else rng.uniform(160, 255, 3)


def draw_background(width: int, height: int, is_dark: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a BGR page of smoothly changing colours, with a few stray lines and circles but no text."""
    patches = np.array([random_colour(is_dark, rng) for _ in range(9)], dtype=np.uint8).reshape(3, 3, 3)
    page = cv2.resize(patches, (width, height))
    for _ in range(rng.integers(1, 4)):
        start, end, centre = rng.integers((width, height), size=(3, 2)).tolist()
        colour = rng.uniform(60, 200, 3).tolist()
        cv2.line(page, start, end, colour, int(rng.integers(1, 3)), cv2.LINE_AA)
        cv2.circle(page, centre, int(rng.integers(8, 60)), colour, 1, cv2.LINE_AA)
    return page


def make_up_word(rng: np.random.Generator) -> str:
    """Return a random number, or a word of alternating consonants and vowels in a random letter case."""
    if rng.random() < 0.15:
        return str(rng.integers(100, 100_000))
    word = ""
    for position in range(rng.integers(3, 9)):
        letters = VOWELS if position % 2 else CONSONANTS
        word += letters[rng.integers(len(letters))]
    return (word, word.title(), word.upper())[rng.integers(3)]


def render_word(word: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Render a word in a random font, size and tilt.

    Return a small coverage mask, from 0 (background) to 255 (text), and the four corners of the word's box in
    that mask.
    """
    font = FONTS[rng.integers(len(FONTS))]
    thickness = int(rng.integers(1, 3))
    scale = cv2.getFontScaleFromHeight(font, int(rng.integers(*TEXT_HEIGHTS)), thickness)
    (text_width, text_height), _ = cv2.getTextSize(word, font, scale, thickness)
    ink = np.zeros((3 * text_height, text_width + 2 * text_height), dtype=np.uint8)
    cv2.putText(ink, word, (text_height, 2 * text_height), font, scale, (255,), thickness, cv2.LINE_AA)
    left, top, width, height = np.add(cv2.boundingRect(ink), (-PADDING, -PADDING, 2 * PADDING, 2 * PADDING))
    box = np.array([[0, 0], [width, 0], [width, height], [0, height]]) + np.array([left, top])
    tilt = rotation(rng.uniform(-15, 15))
    matrix = translation(*(GAP - transform(box, tilt).min(axis=0))) @ tilt
    corners = transform(box, matrix)
    size = (corners.max(axis=0) + GAP).astype(int).tolist()
    return cv2.warpAffine(ink, matrix[:2], size), corners
