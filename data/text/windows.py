"""A text file as windows of tokens. A token is a byte of UTF-8, so no vocabulary is needed for any text."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt

from concern.config.bounds import Fraction
from concern.config.markers import Objection
from concern.errors import InputError
from data.drawing import loader_generator
from data.files.encodings import Encoding, python_encoding, read_text
from data.loading.collating import default_collate

NO_TARGET = -100  # This is the default `ignore_index` of torch's cross_entropy.


class TextWindows:
    """Samples of `tokens` and the `targets` that follow them. Each token but the first is a target once.

    Args:
        file: The text file.
        length: The number of tokens in a window. The last window is padded.
        span: The part of the file to use, as a start and an end in fractions of its length.
        anywhere: Start each window at a random offset instead of after the previous one. This suits training.
        encoding: The file's encoding.
    """

    def __init__(
        self,
        file: Path,
        length: PositiveInt = 128,
        span: tuple[Fraction, Fraction] = (0, 1),
        anywhere: bool = False,
        encoding: Encoding = "utf-8",
    ) -> None:
        """Load the `span` of the file as UTF-8 bytes. Raise an InputError if it has fewer than two."""
        all_tokens = np.frombuffer(read_text(file, python_encoding(encoding)).encode(), np.uint8)
        start, end = (round(fraction * len(all_tokens)) for fraction in span)
        self.tokens = all_tokens[start:end].copy()
        self.length = length
        self.anywhere = anywhere
        if len(self.tokens) < 2:
            raise InputError(f"{file} has {len(all_tokens)} bytes of text, too few for the span {list(span)}")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error unless `span` ends after it starts."""
        start, end = arguments.get("span", (0, 1))
        if start >= end:
            yield Objection("span", "the span is empty", "give its start and then its end, such as [0.9, 1]")

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def data_fingerprint(self) -> str:
        """Return a hash of the text's bytes, by which a later command detects that the data has changed."""
        return hashlib.sha256(self.tokens.data).hexdigest()

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return window number `index`, which starts where the one before it ended.

        If a loader calls this through a subclass's `__getitem__`, `anywhere` applies as in `draw_sample`.
        """
        if self.anywhere and (rng := loader_generator.get()):
            return self.draw_sample(index, rng)
        return self.window_at(range(len(self))[index] * self.length)

    def draw_sample(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """Return window number `index`, or a window at a random offset if `self.anywhere` is set."""
        if not self.anywhere:
            return self[index]
        return self.window_at(self.draw_starts([rng])[0])

    def draw_starts(self, rngs: Iterable[np.random.Generator]) -> list[int]:
        """Return a random token offset for a window from each generator."""
        offsets = max(len(self.tokens) - self.length, 1)
        return [int(rng.integers(offsets)) for rng in rngs]

    def draw_collated_batch(self, indices: list[int], rngs: Iterator[np.random.Generator]) -> dict[str, Any]:
        """Return the collated windows that `draw_sample` gives for these indices and generators."""
        if self.anywhere:
            starts = self.draw_starts(rngs)
        else:
            all_starts = range(0, len(self.tokens) - 1, self.length)
            starts = [all_starts[index] for index in indices]
        windows = whole_windows(self.tokens, starts, self.length + 1)
        if windows is None:
            return default_collate([self.window_at(start) for start in starts])
        return {
            "tokens": torch.from_numpy(windows[:, :-1].astype(np.int64)),
            "targets": torch.from_numpy(windows[:, 1:].astype(np.int64)),
            "start": torch.from_numpy(np.array(starts, np.int64)),
        }

    def window_at(self, start: int) -> dict[str, Any]:
        """Return the sample for the window that begins at the token offset `start`.

        `tokens` and `targets` both have shape (length,), and each target is the next token. A window that
        reaches the end of the text is padded, with targets that the loss ignores.
        """
        window = self.tokens[start : start + self.length + 1]
        tokens = window[:-1].astype(np.int64)
        targets = window[1:].astype(np.int64)
        if padding := self.length - len(tokens):
            tokens = np.pad(tokens, (0, padding))
            targets = np.pad(targets, (0, padding), constant_values=NO_TARGET)
        return {"tokens": torch.from_numpy(tokens), "targets": torch.from_numpy(targets), "start": start}


def whole_windows(tokens: np.ndarray, starts: list[int], length: int) -> np.ndarray | None:
    """Return a row of `length` tokens from each start, or None if the text ends inside one of the rows."""
    if max(starts) + length > len(tokens):
        return None
    return np.array([tokens[start : start + length] for start in starts])
