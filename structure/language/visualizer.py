"""What a language model writes, and where it is surprised."""

import codecs
import math
from dataclasses import dataclass
from typing import Annotated, Any

from PIL import Image
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from concern.imaging.drawing import blank, font, tint
from structure.language.generating import continued, printable
from structure.language.measurer import token_losses

COLUMNS, CELL_WIDTH, CELL_HEIGHT = 32, 12, 22
REDDEST = 8  # nats


@dataclass
class LanguageVisualizer:
    """Generate text, and draw windows with each character shaded by its loss.

    Args:
        prompt: What the generated text goes on from.
        length: Bytes to generate.
        temperature: Lower is more cautious, and 0 always takes the likeliest byte.
    """

    prompt: Annotated[str, Field(min_length=1)] = "\n"
    length: PositiveInt = 300
    temperature: NonNegativeFloat = 0.8

    def plot(self, model: Any) -> dict[str, str]:
        start, device = self.prompt.encode(), next(model.parameters()).device
        added = continued(model, start, model.context, self.length, self.temperature, device)
        return {"sample": printable((start + added).decode(errors="replace"))}

    def visualize(self, batch: dict[str, Any], output: Tensor, interested: Any) -> dict[str, Image.Image]:
        windows = zip(
            batch["start"].tolist(), batch["targets"], token_losses(output, batch["targets"]), strict=True
        )
        return {
            f"from_byte_{start}": shaded(targets.tolist(), losses.tolist())
            for start, targets, losses in windows
        }


def shaded(tokens: list[int], losses: list[float]) -> Image.Image:
    decoder, cells, nats = codecs.getincrementaldecoder("utf-8")("ignore"), [], 0.0
    for token, loss in zip(tokens, losses, strict=True):
        nats += loss
        if token >= 0 and (character := decoder.decode(bytes([token]))):
            cells.append((character if character.isprintable() else "/", nats))
            nats = 0
    picture, pen = blank(COLUMNS * CELL_WIDTH, max(math.ceil(len(cells) / COLUMNS), 1) * CELL_HEIGHT)
    for index, (character, loss) in enumerate(cells):
        left, top = index % COLUMNS * CELL_WIDTH, index // COLUMNS * CELL_HEIGHT
        pen.rectangle((left, top, left + CELL_WIDTH, top + CELL_HEIGHT), tint((248, 90, 90), loss / REDDEST))
        pen.text((left + CELL_WIDTH / 2, top + 16), character, "black", font(14), anchor="ms")
    return picture
