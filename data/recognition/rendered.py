"""Lines that are drawn from text, and so need no labelling."""

import logging
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import AfterValidator, PositiveInt

from concern.config.bounds import Fraction
from concern.errors import InputError
from concern.imaging.lines import clean_text, prepared_width, resized
from concern.roles import Dataset, Process, Sample
from concern.seeding import generator
from data.combined import innermost
from data.files.encodings import python_encoding, read_text
from data.processes.running import run_processes
from data.recognition.dataset import Height, LineDataset
from data.recognition.typeface import PROBE_SIZE, Typeface, glyph, require_shaping, stands_alone

log = logging.getLogger("labrig")

MOST_WORDS, MOST_CHARACTERS = 5, 40
SIZES = (10, 11, 12, 13, 14, 16, 18, 20, 24, 28)  # of the font; small ones give the shapes of coarse print
SMALLEST_FOR_ANY_SCRIPT = 16
STRETCHES = (0.65, 1.25)


class RenderedLines(LineDataset):
    """A few words at a time, in print of many sizes, weights and spacings. Training draws each anew.

    Args:
        size: The number of lines.
        text: A file to take the words from.
        texts_of: A dataset of lines to take them from. With neither, they are made of letters and digits.
        fonts: Font files. A line takes one that has all its characters. Pillow's own has little beyond ASCII.
        made_up: The share of characters that are replaced by any other, which shows rare ones more often.
        any_case: If the labels are all in one letter case, print the words in any.
        encoding: Of `text`.
        seed: The texts depend on this alone; give validation another seed.
        height: Of a line in a batch.
        processes: What each sample passes through, in order.
    """

    def __init__(
        self,
        size: PositiveInt,
        text: Path | None = None,
        texts_of: Dataset | None = None,
        fonts: Sequence[Path] = (),
        made_up: Fraction = 0.1,
        any_case: bool = False,
        encoding: Annotated[str, AfterValidator(python_encoding)] = "utf-8",
        seed: int = 0,
        height: Height = 32,
        processes: Sequence[Process] = (),
    ) -> None:
        self.seed, self.height = seed, height
        self.faces = [Typeface(file) for file in fonts] or [Typeface(None)]
        rng = generator("lines", seed)
        passages = read_text(text, python_encoding(encoding)).split("\n") if text else []
        passages += [] if texts_of is None else labels_of(texts_of)
        if text is None and texts_of is None:
            passages = made_up_passages(rng)
        self.any_case = any_case and has_one_case("".join(passages))
        source = WordSource([clean_text(one) for one in passages], self.faces)
        lines = [source.draw(made_up, rng) for _ in range(size)]
        self.face_numbers = np.array([number for _, number in lines])
        widths = [width_of(line, self.faces[number], height, rng) for line, number in lines]
        names = [f"line_{seed}_{index}" for index in range(size)]
        super().__init__([line for line, _ in lines], names, widths, height, processes)

    def load(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        rng = rng or generator("line", self.seed, index)
        text, face = self.texts[index], self.faces[self.face_numbers[index]]
        if self.any_case:
            printed = (text, text.title(), text.lower(), text.title())[rng.integers(4)]
            text = printed if len(printed) == len(text) and all(map(face.has, printed)) else text
        ink = printed_ink(text, face, rng)
        top, bottom, left, right = rng.integers(1, self.height // 5 + 1, 4)
        ink = resized(ink, max(self.lengths[index] - left - right, 2), self.height - top - bottom)
        paper = 255 - cv2.copyMakeBorder(ink, top, bottom, left, right, cv2.BORDER_CONSTANT)
        return self.sample(index, cv2.cvtColor(paper, cv2.COLOR_GRAY2BGR))

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        return run_processes(self.processes, self.load(index, rng), rng)


class WordSource:
    """Draws short runs of words from the passages that some font can print."""

    def __init__(self, passages: list[str], faces: list[Typeface]) -> None:
        characters = "".join(sorted({one for passage in passages for one in passage}))
        require_shaping(characters)
        self.alphabets = [set(filter(face.has, characters)) for face in faces]
        self.spares = [sorted(filter(stands_alone, one - {" "})) for one in self.alphabets]
        self.passages = [passage for passage in passages if passage and self.faces_for(passage)]
        missing = "".join(sorted(set(characters).difference(*self.alphabets)))
        advice = f"no one font has all their characters, such as {missing[:20]!r}; add to `fonts`"
        if not self.passages:
            raise InputError(f"no line can be rendered: {advice}" if characters else "the text has no words")
        if left_out := sum(map(bool, passages)) - len(self.passages):
            log.warning(f"{left_out} lines of the text are not rendered: {advice}")
        self.ends = np.cumsum([min(len(passage), 10**6) for passage in self.passages])

    def faces_for(self, text: str) -> list[int]:
        return [number for number, alphabet in enumerate(self.alphabets) if alphabet.issuperset(text)]

    def draw(self, made_up: float, rng: np.random.Generator) -> tuple[str, int]:
        """A line's text, and the number of its font."""
        passage = self.passages[np.searchsorted(self.ends, rng.integers(self.ends[-1]), side="right")]
        place = int(rng.integers(len(passage)))
        # From the start of that word, or from anywhere in a script that has no spaces.
        earliest = max(place - MOST_CHARACTERS, 0)
        start = max(passage.rfind(" ", earliest, place) + 1, earliest)
        words = passage[start : start + MOST_CHARACTERS].split()
        text = " ".join(words[: rng.integers(1, MOST_WORDS + 1)])
        number = int(rng.choice(self.faces_for(text)))
        if all(map(stands_alone, text)):
            spares = self.spares[number]
            text = "".join(
                spares[rng.integers(len(spares))] if one != " " and chance < made_up else one
                for one, chance in zip(text, rng.random(len(text)), strict=True)
            )
        return text, number


def has_one_case(text: str) -> bool:
    """A few labels that were typed in the other case do not count."""
    capitals, small = sum(map(str.isupper, text)), sum(map(str.islower, text))
    return min(capitals, small) <= 0.001 * max(capitals, small)


def labels_of(dataset: Any) -> list[str]:
    lines = [innermost(dataset, index) for index in range(len(dataset))]
    if not all(isinstance(inner, LineDataset) for inner, _ in lines):
        raise InputError("`texts_of` takes a dataset of lines; put a detection dataset in CroppedLines")
    return [inner.texts[place] for inner, place in lines]


def made_up_passages(rng: np.random.Generator) -> list[str]:
    kinds = (string.ascii_lowercase, string.ascii_uppercase, string.digits)
    words = ("".join(rng.choice(list(kinds[number % 3]), rng.integers(1, 9))) for number in range(3000))
    return [" ".join(words)]


def width_of(text: str, face: Typeface, height: int, rng: np.random.Generator) -> int:
    natural = sum(glyph(face, character).shape[1] for character in text)
    return prepared_width(
        PROBE_SIZE, round(natural * rng.uniform(*STRETCHES) * 0.85) + PROBE_SIZE // 4, height
    )


def printed_ink(text: str, face: Typeface, rng: np.random.Generator) -> np.ndarray:
    """Cut to the ink, but at least from the height of a capital down to the baseline."""
    size = SIZES[rng.integers(len(SIZES))]
    size = size if text.isascii() else max(size, SMALLEST_FOR_ANY_SCRIPT)
    cell = round(size * rng.uniform(0.55, 0.72)) if text.isascii() and rng.random() < 0.7 else None
    ink = face._replace(size=size, is_sharp=rng.random() < 0.6).ink(text, cell)
    left, top, width, height = cv2.boundingRect(ink)
    ink = ink[min(top, round(0.8 * size)) : max(top + height, 3 * size // 2), left : left + max(width, 1)]
    if rng.random() < 0.3:  # bold, by printing each dot twice
        ink = cv2.dilate(np.pad(ink, ((0, 0), (0, 1))), np.ones((1, 2), np.uint8))
    return ink
