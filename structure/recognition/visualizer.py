"""Pictures of lines with their label and their reading."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz.distance import Levenshtein

from concern.errors import InputError
from concern.imaging.drawing import blank, font, tile_pictures

SIZE, ROW, INDENT = 16, 22, 48
RED = (220, 38, 38)


class RecognitionVisualizer:
    """Draw each line above its label and its reading, with what differs in red, and a sheet of the worst.

    Args:
        font_file: A font for the texts. Without one, characters outside ASCII are shown by their number.
    """

    def __init__(self, font_file: Path | None = None) -> None:
        self.has_own_font = font_file is not None
        try:
            self.font = ImageFont.truetype(font_file, SIZE) if font_file else font(SIZE)
        except OSError:
            raise InputError(f"cannot read the font {font_file}; name a .ttf or .otf file") from None

    def visualize(self, batch: dict[str, Any], output: Sequence[Any], interested: Any) -> dict[str, Any]:
        pictures = {}
        for index, (name, label) in enumerate(zip(batch["filename"], batch["text"], strict=True)):
            line = batch["image"][index, 0, :, : batch["width"][index]].float().cpu().numpy()
            reading = getattr(output[index], "text", output[index])
            pictures[PurePath(name).name] = self.draw(line, label, reading)
        return pictures

    def summarize(self, raws: list[Any], worst: list[Image.Image]) -> dict[str, Image.Image]:
        return {"worst_lines": tile_pictures(worst, 1)} if worst else {}

    def draw(self, line: np.ndarray, label: str, reading: str) -> Image.Image:
        height, width = line.shape
        longest = max(self.font.getlength(self.shown(text)) for text in (label, reading))
        picture, pen = blank(INDENT + max(width, round(longest)) + SIZE, height + 2 * ROW + 4)
        tones = 255 * (line.max() - line) / max(np.ptp(line), 1e-6)
        picture.paste(Image.fromarray(tones.astype(np.uint8)), (INDENT, 0))
        changes = Levenshtein.opcodes(label, reading)
        labelled = [(label[one.src_start : one.src_end], one.tag == "equal") for one in changes]
        read = [(reading[one.dest_start : one.dest_end], one.tag == "equal") for one in changes]
        self.write(pen, height + 2, "label", labelled)
        self.write(pen, height + 2 + ROW, "read", read)
        return picture

    def write(self, pen: ImageDraw.ImageDraw, top: int, title: str, parts: list[tuple[str, bool]]) -> None:
        pen.text((2, top + 2), title, "grey", font(13))
        left: float = INDENT
        for part, is_same in parts:
            text = self.shown(part)
            right = left + self.font.getlength(text)
            pen.text((left, top), text, "black" if is_same else RED, self.font)
            if text and not is_same:  # so that a space shows too
                pen.line((left, top + ROW - 3, right, top + ROW - 3), RED)
            left = right

    def shown(self, text: str) -> str:
        return text if self.has_own_font else text.encode("ascii", "backslashreplace").decode()
