"""A text file as windows of a pretrained tokenizer's tokens."""

import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from concern.config.bounds import Fraction
from concern.errors import InputError
from data.files.encodings import Encoding, python_encoding, read_text
from data.loading.collating import default_collate
from data.text.windows import NO_TARGET, TextWindows, whole_windows

# A text is tokenized in chunks, since a tokenizer needs some hundred times a text's size in memory.
CHUNK_CHARACTERS = 1 << 18


class TokenWindows:
    """Samples of `input_ids` and `labels`, for a causal language model that shifts the labels itself.

    Args:
        file: The text file.
        tokenizer: A tokenizer from transformers.
        length: The number of tokens in a window. The last window is padded.
        span: The part of the file to use, as a start and an end in fractions of its length.
        encoding: The file's encoding.
    """

    objections = staticmethod(TextWindows.objections)

    def __init__(
        self,
        file: Path,
        tokenizer: Callable[..., Any],
        length: Annotated[int, Field(ge=2)] = 128,
        span: tuple[Fraction, Fraction] = (0, 1),
        encoding: Encoding = "utf-8",
    ) -> None:
        """Tokenize the `span` of the file. Raise an InputError if that gives fewer than two tokens."""
        text = read_text(file, python_encoding(encoding))
        start, end = (round(fraction * len(text)) for fraction in span)
        token_chunks = [
            np.array(tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
            for chunk in split_into_chunks(text[start:end])
        ]
        if sum(map(len, token_chunks)) < 2:
            raise InputError(f"{file} has {len(text)} characters, too few for the span {list(span)}")
        self.tokens = np.concatenate(token_chunks)
        self.length = length
        self.text_digest = hashlib.sha256(text[start:end].encode()).hexdigest()

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / (self.length - 1))

    def data_fingerprint(self) -> str:
        """Return a hash of the untokenized text, which identifies the data whatever the tokenizer is."""
        return self.text_digest

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a window's `input_ids` and `labels`, both of shape (length,).

        The labels equal the ids, but are -100 (ignored by the loss) for the first token and for padding. A
        model cannot predict a window's first token, so each window starts with the last token of the previous
        window. Every token except the text's first is then a label exactly once.
        """
        start = self.window_starts()[index]
        tokens = torch.from_numpy(self.tokens[start : start + self.length])
        input_ids = torch.zeros(self.length, dtype=torch.int64)
        input_ids[: len(tokens)] = tokens
        labels = torch.full((self.length,), NO_TARGET)
        labels[1 : len(tokens)] = tokens[1:]
        return {"input_ids": input_ids, "labels": labels}

    def window_starts(self) -> range:
        """Return the token offset at which each window begins."""
        return range(0, len(self.tokens) - 1, self.length - 1)

    def draw_collated_batch(self, indices: list[int], rngs: Iterator[np.random.Generator]) -> dict[str, Any]:
        """Return the collated windows at these indices. Nothing is random, so `rngs` is not used."""
        starts = self.window_starts()
        windows = whole_windows(self.tokens, [starts[index] for index in indices], self.length)
        if windows is None:
            return default_collate([self[index] for index in indices])
        input_ids = windows.astype(np.int64)
        labels = input_ids.copy()
        labels[:, 0] = NO_TARGET
        return {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}


def split_into_chunks(text: str) -> Iterator[str]:
    """Yield the text in chunks of at most CHUNK_CHARACTERS, cut at line ends where it has any.

    A cut elsewhere might split a word, and so change its tokens.
    """
    start = 0
    while start < len(text):
        end = start + CHUNK_CHARACTERS
        if end < len(text) and (last_line_end := text.rfind("\n", start, end)) >= 0:
            end = last_line_end + 1
        yield text[start:end]
        start = end
