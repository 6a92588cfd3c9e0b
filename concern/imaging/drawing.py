"""Drawing helpers for visualizers. They use Pillow, so that the recipes need no plotting library."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

GAP = 6  # The pixels between two pictures in a grid.


@cache
def font(size: int) -> Any:
    """Return Pillow's built-in font at `size` pixels."""
    return ImageFont.load_default(size)


def blank(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Return a new white RGB picture, and the object with which to draw on it."""
    picture = Image.new("RGB", (width, height), "white")
    return picture, ImageDraw.Draw(picture)


def shorten(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` characters, which ends in "…" if it was cut."""
    line = " ".join(text.split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def tint(colour: tuple[int, int, int], strength: float) -> tuple[int, ...]:
    """Return a mix of white and `colour`: white at strength 0, and the full colour at 1.

    A strength that is not finite gives the full colour.
    """
    strength = min(max(strength, 0), 1) if math.isfinite(strength) else 1
    return tuple(round(255 + (channel - 255) * strength) for channel in colour)


def tile_pictures(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    """Return one picture that shows all `pictures` in a grid, row by row, with at most `columns` in a row."""
    cell_width = max(picture.width for picture in pictures) + GAP
    cell_height = max(picture.height for picture in pictures) + GAP
    columns = min(columns, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    sheet, _ = blank(columns * cell_width + GAP, rows * cell_height + GAP)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(picture, (GAP + column * cell_width, GAP + row * cell_height))
    return sheet
