"""Drawing text in a font, as ink from 0 to 255."""

import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from concern.errors import InputError

NO_CHARACTER = "\U0010ffff"  # a font draws its sign for a missing character
PROBE_SIZE = 24


class Typeface(NamedTuple):
    file: Path | None  # None is Pillow's own font, which has little more than ASCII
    size: int = PROBE_SIZE
    is_sharp: bool = False  # black and white dots, as a till's printer makes

    def has(self, character: str) -> bool:
        return character == " " or not np.array_equal(glyph(self, character), glyph(self, NO_CHARACTER))

    def ink(self, text: str, cell: int | None = None) -> np.ndarray:
        """Two sizes high, with the baseline at three quarters. With a `cell`, letters have that width."""
        if not all(map(stands_alone, text)):
            return drawn(self, text)
        # Letters that are drawn once and kept are many times as quick as a line drawn whole.
        return np.hstack([glyph(self, character, cell) for character in text])


def stands_alone(character: str) -> bool:
    """Whether it keeps its shape and its place whatever its neighbours are."""
    is_mark = unicodedata.category(character).startswith("M")
    return not is_mark and unicodedata.bidirectional(character) not in ("R", "AL")


def require_shaping(characters: str) -> None:
    if (shaped := [one for one in characters if not stands_alone(one)]) and not features.check("raqm"):
        raise InputError(f"Pillow needs the library FriBiDi to lay out text with {shaped[0]!r}; install it")


@lru_cache(maxsize=4096)
def opened(file: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    except OSError:
        raise InputError(f"cannot read the font {file}; name a .ttf or .otf file") from None


def drawn(face: Typeface, text: str) -> np.ndarray:
    font = opened(face.file, face.size)
    image = Image.new("L", (max(round(font.getlength(text)), 1), 2 * face.size))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1" if face.is_sharp else "L"
    pen.text((0, 3 * face.size // 2), text, 255, font, anchor="ls")
    return np.asarray(image)


@lru_cache(maxsize=2**16)
def glyph(face: Typeface, character: str, cell: int | None = None) -> np.ndarray:
    ink = drawn(face, character)
    if cell is None:
        return ink
    if (spare := cell - ink.shape[1]) < 0:
        return cv2.resize(ink, (cell, len(ink)), interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), (spare // 2, spare - spare // 2)))
