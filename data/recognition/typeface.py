"""Drawing text in a font. The result is called ink: a grey image from 0 (no ink) to 255."""

import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from concern.errors import InputError

NO_CHARACTER = "\U0010ffff"  # No font has this, so each draws its sign for a missing character.
PROBE_SIZE = 24  # Characters are looked for and measured at this font size.


class Typeface(NamedTuple):
    """A font at one size."""

    file: Path | None  # None is Pillow's built-in font, which has little more than ASCII.
    size: int = PROBE_SIZE
    is_sharp: bool = False  # If so, it has only black and white dots, as a till's printer makes.

    def has_character(self, character: str) -> bool:
        """Return whether the font draws this character as anything but its sign for a missing one."""
        if character == " ":
            return True
        return not np.array_equal(draw_glyph(self, character), draw_glyph(self, NO_CHARACTER))

    def draw_text(self, text: str, cell_width: int | None = None) -> np.ndarray:
        """Return the ink of a line, twice the font's size high, with its baseline three quarters down.

        With a `cell_width`, every character is that wide, unless the text is in a script that needs shaping.
        """
        if not all(map(needs_no_shaping, text)):
            return draw_with_pillow(self, text)
        # Joining cached characters is many times as quick as drawing the whole line.
        return np.hstack([draw_glyph(self, character, cell_width) for character in text])


def needs_no_shaping(character: str) -> bool:
    """Return whether a character keeps its shape and its place whatever its neighbours are.

    Combining marks and the letters of right-to-left scripts do not.
    """
    is_mark = unicodedata.category(character).startswith("M")
    return not is_mark and unicodedata.bidirectional(character) not in ("R", "AL")


def require_shaping(characters: str) -> None:
    """Raise an InputError if any of the characters needs shaping, and this Pillow cannot shape text."""
    shaped_characters = [character for character in characters if not needs_no_shaping(character)]
    if shaped_characters and not features.check("raqm"):
        raise InputError(
            f"Pillow needs the library FriBiDi to lay out text with {shaped_characters[0]!r}; install it"
        )


@lru_cache(maxsize=4096)
def load_font(file: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the font in a file at this size, or Pillow's built-in font for None."""
    try:
        return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    except OSError:
        raise InputError(f"cannot read the font {file}; name a .ttf or .otf file") from None


def draw_with_pillow(typeface: Typeface, text: str) -> np.ndarray:
    """Return the ink of a text as Pillow lays it out, twice the font's size high and as wide as the text."""
    font = load_font(typeface.file, typeface.size)
    image = Image.new("L", (max(round(font.getlength(text)), 1), 2 * typeface.size))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1" if typeface.is_sharp else "L"
    pen.text((0, 3 * typeface.size // 2), text, 255, font, anchor="ls")
    return np.asarray(image)


@lru_cache(maxsize=2**16)
def draw_glyph(typeface: Typeface, character: str, cell_width: int | None = None) -> np.ndarray:
    """Return the ink of one character. With a `cell_width`, it is squeezed or centred to be that wide."""
    ink = draw_with_pillow(typeface, character)
    if cell_width is None:
        return ink
    spare_width = cell_width - ink.shape[1]
    if spare_width < 0:
        return cv2.resize(ink, (cell_width, len(ink)), interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), (spare_width // 2, spare_width - spare_width // 2)))
