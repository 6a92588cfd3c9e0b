"""A text file as windows of a pretrained tokenizer's tokens."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field

from concern.config.bounds import Fraction
from concern.errors import InputError
from data.files.encodings import python_encoding, read_text
from data.text.windows import NO_TARGET, TextWindows

PIECE = 1 << 18  # characters; a tokenizer needs some hundred times a text's size in memory


class TokenWindows:
    """Samples of `input_ids` and `labels`, for a causal language model that shifts the labels itself.

    Args:
        file: Any text.
        tokenizer: One of transformers'.
        length: Tokens in a window. The last window is padded.
        span: The part of the file to use, as two shares of its length.
        encoding: The file's encoding.
    """

    objections = staticmethod(TextWindows.objections)

    def __init__(
        self,
        file: Path,
        tokenizer: Callable[..., Any],
        length: Annotated[int, Field(ge=2)] = 128,
        span: tuple[Fraction, Fraction] = (0, 1),
        encoding: Annotated[str, AfterValidator(python_encoding)] = "utf-8",
    ) -> None:
        text = read_text(file, python_encoding(encoding))
        start, end = (round(share * len(text)) for share in span)
        parts = [
            np.array(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
            for piece in pieces(text[start:end])
        ]
        if sum(map(len, parts)) < 2:
            raise InputError(f"{file} has {len(text)} characters, too few for the span {list(span)}")
        self.tokens, self.length = np.concatenate(parts), length

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / (self.length - 1))

    def __getitem__(self, index: int) -> dict[str, Any]:
        # A window's first token is no target, so it is the last of the window before.
        start = range(0, len(self.tokens) - 1, self.length - 1)[index]
        tokens = torch.from_numpy(self.tokens[start : start + self.length])
        input_ids, labels = torch.zeros(self.length, dtype=torch.int64), torch.full((self.length,), NO_TARGET)
        input_ids[: len(tokens)], labels[1 : len(tokens)] = tokens, tokens[1:]
        return {"input_ids": input_ids, "labels": labels}


def pieces(text: str) -> Iterator[str]:
    """Cut at line ends where there are any, so that no word is split."""
    start = 0
    while start < len(text):
        end = start + PIECE
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield text[start:end]
        start = end
