"""Lines that are drawn from text, and need no labelling."""

import logging
import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydantic import PositiveInt

from concern.config.bounds import Fraction
from concern.errors import InputError
from concern.imaging.lines import clean_text, prepared_width
from concern.roles import Dataset, Process, Sample
from concern.seeding import generator
from data.processes.running import run_processes
from data.recognition.dataset import Height, LineDataset

log = logging.getLogger("labrig")

MOST_WORDS = 4
SIZES = (10, 11, 12, 13, 14, 16, 18, 20, 24, 28)


class RenderedLines(LineDataset):
    def __init__(self, size: PositiveInt, words: Dataset, fonts: Sequence[Path] = (), any_case: bool = False, made_up: Fraction = 0.3,
                 seed: int = 0, height: Height = 32, processes: Sequence[Process] = ()) -> None:
        self.fonts, self.any_case = list(fonts) or [None], any_case
        rng = generator("lines", seed)
        vocabulary = sorted({w for t in words.texts for w in t.split()})
        letters = sorted({c for w in vocabulary for c in w})
        def word():
            w = vocabulary[rng.integers(len(vocabulary))]
            return "".join(letters[rng.integers(len(letters))] if rng.random() < made_up else c for c in w)
        texts = [" ".join(word() for _ in range(rng.integers(1, MOST_WORDS + 1))) for _ in range(size)]
        self.advance = rng.uniform(0.32, 0.62, size)
        widths = [prepared_width(100, round(100 * a * len(t) + 20), height) for a, t in zip(self.advance, texts)]
        self.height = height
        super().__init__(texts, [f"line_{seed}_{i}" for i in range(size)], widths, height, processes)

    def load(self, index, rng=None):
        rng = rng or generator(index)
        text = self.texts[index]
        if self.any_case:
            text = (text, text.title(), text.lower(), text.title())[rng.integers(4)]
        size = SIZES[rng.integers(len(SIZES))]
        face, sharp = self.fonts[rng.integers(len(self.fonts))], rng.random() < 0.6
        glyphs = [glyph(face, size, c, sharp) for c in text]
        if rng.random() < 0.7:
            cell = round(size * rng.uniform(0.55, 0.72))
            glyphs = [in_cell(face, size, c, sharp, cell) for c in text]
        ink = np.hstack(glyphs)
        x, y, w, h = cv2.boundingRect(ink)
        y, h = min(y, int(size * 0.3)), max(y + h, size) - min(y, int(size * 0.3))
        ink = ink[y : y + h, x : x + max(w, 1)]
        if rng.random() < 0.3:
            ink = cv2.dilate(np.pad(ink, ((0, 0), (0, 1))), np.ones((1, 2), np.uint8))
        t, b, l, r = rng.integers(1, 7, 4)
        ink = cv2.resize(ink, (max(int(self.lengths[index]) - l - r, 2), self.height - t - b), interpolation=cv2.INTER_LINEAR)
        return self.sample(index, cv2.cvtColor(255 - np.pad(ink, ((t, b), (l, r))), cv2.COLOR_GRAY2BGR))

    def draw_sample(self, index, rng):
        return run_processes(self.processes, self.load(index, rng), rng)


@cache
def glyph(face, size, c, sharp):
    font = ImageFont.truetype(face, size) if face else ImageFont.load_default(size)
    image = Image.new("L", (max(round(font.getlength(c)), 1), size * 3 // 2))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1" if sharp else "L"
    pen.text((0, size), c, 255, font, anchor="ls")
    return np.asarray(image)

@cache
def in_cell(face, size, c, sharp, cell):
    g = glyph(face, size, c, sharp)
    if g.shape[1] > cell:
        return cv2.resize(g, (cell, len(g)), interpolation=cv2.INTER_AREA)
    spare = cell - g.shape[1]
    return np.pad(g, ((0, 0), (spare // 2, spare - spare // 2)))
