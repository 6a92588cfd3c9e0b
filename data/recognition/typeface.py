"""Drawing text in a font. The result is called ink: a grey image from 0 (no ink) to 255."""

import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from concern.errors import InputError
from concern.imaging.direction import has_right_to_left, runs_right_to_left

NO_CHARACTER = "\U0010ffff"  # No font has this, so each draws its missing-character glyph.
JOINERS = "\u200c\u200d"  # These have no ink, but show in the shapes of their neighbours, as in Persian.
PROBE_SIZE = 24  # Characters are looked for and measured at this font size.


class Typeface(NamedTuple):
    """A font at one size."""

    file: Path | None  # None is Pillow's built-in font, which has little more than ASCII.
    size: int = PROBE_SIZE
    is_sharp: bool = False  # If so, it has only black and white dots, without anti-aliasing.

    def has_character(self, character: str) -> bool:
        """Return whether the font draws this character with ink, and not as its missing-character box."""
        if character == " " or character in JOINERS:
            return True
        try:
            # The mask also covers ink outside the character's own width, which is where an accent lies.
            has_ink = bool(load_font(self.file, self.size).getmask(character).getbbox())
        except ValueError:  # Shaping leaves no glyph of an invisible character, if the font has no space.
            return False
        return has_ink and not np.array_equal(draw_glyph(self, character), draw_glyph(self, NO_CHARACTER))

    def draw_text(self, text: str, cell_width: int | None = None) -> np.ndarray:
        """Render a line of text as a greyscale mask, from 0 (background) to 255 (text).

        The mask is twice as high as the font's size, with the baseline three quarters of the way down. With a
        `cell_width`, every character is that many pixels wide, unless the script needs text shaping.
        """
        if has_right_to_left(text) or not all(map(needs_no_shaping, text)):
            return draw_with_pillow(self, text)
        # Concatenating cached glyphs is many times faster than drawing the whole line.
        return np.hstack([draw_glyph(self, character, cell_width) for character in text])


def needs_no_shaping(character: str) -> bool:
    """Return whether a character can be drawn by itself, regardless of its neighbours.

    Combining marks, joiners and the letters of right-to-left scripts cannot: they need text shaping.
    """
    is_mark = unicodedata.category(character).startswith("M") or character in JOINERS
    return not is_mark and unicodedata.bidirectional(character) not in ("R", "AL")


def require_shaping(characters: str) -> None:
    """Raise an InputError if any of the characters needs text shaping, and Pillow lacks support for it."""
    shaped_characters = [
        character
        for character in characters
        if has_right_to_left(character) or not needs_no_shaping(character)
    ]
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
    """Render a string with Pillow as a mask from 0 to 255, twice as high as the font's size."""
    font = load_font(typeface.file, typeface.size)
    image = Image.new("L", (max(round(font.getlength(text)), 1), 2 * typeface.size))
    pen = ImageDraw.Draw(image)
    pen.fontmode = "1" if typeface.is_sharp else "L"
    # The direction is the one for which the recogniser's targets are ordered.
    direction = "rtl" if runs_right_to_left(text) else None
    if text != " ":  # A font without a space would draw its missing-character box.
        pen.text((0, 3 * typeface.size // 2), text, 255, font, anchor="ls", direction=direction)
    return np.asarray(image)


@lru_cache(maxsize=2**16)
def draw_glyph(typeface: Typeface, character: str, cell_width: int | None = None) -> np.ndarray:
    """Render one character as a mask from 0 to 255, squeezed or centred to any `cell_width` in pixels."""
    ink = draw_with_pillow(typeface, character)
    if cell_width is None:
        return ink
    spare_width = cell_width - ink.shape[1]
    if spare_width < 0:
        return cv2.resize(ink, (cell_width, len(ink)), interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), (spare_width // 2, spare_width - spare_width // 2)))
