"""Samples of a language model's text, and pictures of its loss on each character."""

import codecs
import math
from dataclasses import dataclass
from typing import Annotated, Any

from PIL import Image
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from concern.imaging.drawing import blank, font, tint
from structure.language.generating import generate_bytes, replace_unprintable
from structure.language.measurer import token_losses

COLUMNS = 32  # A picture has this many characters in each row.
CELL_WIDTH, CELL_HEIGHT = 12, 22
MAX_SHADED_LOSS = 8  # A character with a loss of this many nats gets the deepest shade.


@dataclass
class LanguageVisualizer:
    """Generate text, and draw windows with each character shaded by its loss.

    Args:
        prompt: The text that the model continues.
        length: The number of bytes to generate.
        temperature: A lower value makes the text more predictable, and 0 always takes the likeliest byte.
    """

    prompt: Annotated[str, Field(min_length=1)] = "\n"
    length: PositiveInt = 300
    temperature: NonNegativeFloat = 0.8

    def plot(self, model: Any) -> dict[str, str]:
        """Return the prompt and the model's continuation of it, as the text `sample`.

        The model must have the attribute `context`, which is its context length in bytes.
        """
        start = self.prompt.encode()
        device = next(model.parameters()).device
        continuation = generate_bytes(model, start, model.context, self.length, self.temperature, device)
        return {"sample": replace_unprintable((start + continuation).decode(errors="replace"))}

    def visualize(self, batch: dict[str, Any], output: Tensor, interested: Any) -> dict[str, Image.Image]:
        """Return a picture of each sequence with its characters shaded by loss, named by its byte offset."""
        windows = zip(
            batch["start"].tolist(), batch["targets"], token_losses(output, batch["targets"]), strict=True
        )
        return {
            f"from_byte_{start}": draw_shaded_text(targets.tolist(), losses.tolist())
            for start, targets, losses in windows
        }


def losses_by_character(tokens: list[int], losses: list[float]) -> list[tuple[str, float]]:
    """Return each character that these UTF-8 bytes spell, with the summed loss of its bytes.

    A negative token is padding.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    characters = []
    character_loss = 0.0
    for token, loss in zip(tokens, losses, strict=True):
        character_loss += loss
        if token >= 0 and (character := decoder.decode(bytes([token]))):
            characters.append((character, character_loss))
            character_loss = 0
    return characters


def draw_shaded_text(tokens: list[int], losses: list[float]) -> Image.Image:
    """Return a picture of the text of these bytes, in which a character is redder the higher its loss is."""
    characters = losses_by_character(tokens, losses)
    row_count = max(math.ceil(len(characters) / COLUMNS), 1)
    picture, pen = blank(COLUMNS * CELL_WIDTH, row_count * CELL_HEIGHT)
    for index, (character, loss) in enumerate(characters):
        left, top = index % COLUMNS * CELL_WIDTH, index // COLUMNS * CELL_HEIGHT
        shade = tint((248, 90, 90), loss / MAX_SHADED_LOSS)
        pen.rectangle((left, top, left + CELL_WIDTH, top + CELL_HEIGHT), shade)
        symbol = character if character.isprintable() else "/"
        pen.text((left + CELL_WIDTH / 2, top + 16), symbol, "black", font(14), anchor="ms")
    return picture
