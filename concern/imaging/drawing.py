"""Small pieces of pictures, made with Pillow so that the recipes need no plotting library."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

GAP = 6


@cache
def font(size: int) -> Any:
    return ImageFont.load_default(size)


def blank(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (width, height), "white")
    return picture, ImageDraw.Draw(picture)


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 1] + "…"


def tint(colour: tuple[int, int, int], strength: float) -> tuple[int, ...]:
    """From white at 0 to the colour at 1."""
    strength = min(max(strength, 0), 1) if math.isfinite(strength) else 1
    return tuple(round(255 + (channel - 255) * strength) for channel in colour)


def tiled(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(one.size[axis] for one in pictures) + GAP for axis in (0, 1))
    columns = min(columns, len(pictures))
    sheet, _ = blank(columns * width + GAP, math.ceil(len(pictures) / columns) * height + GAP)
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (GAP + index % columns * width, GAP + index // columns * height))
    return sheet
