"""A text file as windows of tokens. A token is a byte of UTF-8, so any text needs no vocabulary."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, PositiveInt

from concern.config.bounds import Fraction
from concern.config.slots import Objection
from concern.errors import InputError
from data.files.encodings import python_encoding, read_text

NO_TARGET = -100  # cross_entropy's default `ignore_index`


class TextWindows:
    """Samples of `tokens` and the `targets` that follow them. Each token but the first is a target once.

    Args:
        file: Any text.
        length: Tokens in a window. The last window is padded.
        span: The part of the file to use, as two shares of its length.
        anywhere: For training: start each window at a random place, not where the one before ended.
        encoding: The file's encoding.
    """

    def __init__(
        self,
        file: Path,
        length: PositiveInt = 128,
        span: tuple[Fraction, Fraction] = (0, 1),
        anywhere: bool = False,
        encoding: Annotated[str, AfterValidator(python_encoding)] = "utf-8",
    ) -> None:
        whole = np.frombuffer(read_text(file, python_encoding(encoding)).encode(), np.uint8)
        start, end = (round(share * len(whole)) for share in span)
        self.tokens = whole[start:end].copy()
        self.length, self.anywhere = length, anywhere
        if len(self.tokens) < 2:
            raise InputError(f"{file} has {len(whole)} bytes of text, too few for the span {list(span)}")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        start, end = arguments.get("span", (0, 1))
        if start >= end:
            yield Objection("span", "the span is empty", "give its start and then its end, such as [0.9, 1]")

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.window(range(len(self))[index] * self.length)

    def draw_sample(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        if not self.anywhere:
            return self[index]
        start = rng.integers(max(len(self.tokens) - self.length, 1))
        return self.window(int(start))

    def window(self, start: int) -> dict[str, Any]:
        text = self.tokens[start : start + self.length + 1]
        tokens, targets = text[:-1].astype(np.int64), text[1:].astype(np.int64)
        if short := self.length - len(tokens):
            tokens, targets = (
                np.pad(tokens, (0, short)),
                np.pad(targets, (0, short), constant_values=NO_TARGET),
            )
        return {"tokens": torch.from_numpy(tokens), "targets": torch.from_numpy(targets), "start": start}
