"""Prepared chat data, which lives in a few flat arrays so that workers share it and a file can hold it."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Fate(IntEnum):
    """What became of a row as it was prepared. `describe_fates` in survey.py explains all but WHOLE."""

    WHOLE = 0
    SEVERAL = 1
    DIVIDED = 2
    CUT = 3
    NO_TOOLS = 4
    NO_REASONING = 5
    TOO_LONG = 6
    NO_ANSWER = 7
    ALIKE = 8


class Tokens(NamedTuple):
    """The tokens of a passage, and for each whether it is learnt. The first never is: nothing predicts it."""

    ids: np.ndarray
    is_learnt: np.ndarray

    def cut(self, length: int) -> "Tokens":
        """Return at most `length` tokens from the start, without those that follow the last learnt one."""
        learnt = np.flatnonzero(self.is_learnt[:length])
        end = learnt[-1] + 1 if len(learnt) else 0
        return Tokens(self.ids[:end], self.is_learnt[:end])

    def windows(self, length: int) -> Iterator["Tokens"]:
        """Yield windows of at most `length` tokens, each starting with the previous one's last token."""
        for start in range(0, len(self.ids) - 1, length - 1):
            is_learnt = self.is_learnt[start : start + length].copy()
            is_learnt[0] = False
            yield Tokens(self.ids[start : start + length], is_learnt)


class Corpus(NamedTuple):
    """The rows of a source that are learnt. Each has one sequence or more, which the model reads one by one.

    Args:
        ids: The tokens of all sequences.
        is_learnt: Whether each token is learnt.
        token_starts: Where each sequence starts in `ids`, followed by the length of `ids`.
        sides: For each sequence, 1 if it belongs to a rejected answer, and otherwise 0.
        sequence_starts: The index of each row's first sequence, followed by the number of sequences.
        keys: A hash of each row's content.
        row_count: The number of rows in the source, including those that are left out.
        fate_counts: How many of those had each Fate.
        first_places: For each Fate, the place of the first row that had it, without the source's name.
    """

    ids: np.ndarray
    is_learnt: np.ndarray
    token_starts: np.ndarray
    sides: np.ndarray
    sequence_starts: np.ndarray
    keys: np.ndarray
    row_count: np.ndarray
    fate_counts: np.ndarray
    first_places: np.ndarray

    def sequence(self, number: int) -> Tokens:
        start, end = self.token_starts[number : number + 2]
        return Tokens(self.ids[start:end], self.is_learnt[start:end])

    def select(self, span: tuple[float, float]) -> "Corpus":
        """Return the corpus of the rows that are in `span`."""
        has_row = are_in_span(self.keys, span)
        if has_row.all():
            return self
        sequence_counts, lengths = np.diff(self.sequence_starts), np.diff(self.token_starts)
        has_sequence = np.repeat(has_row, sequence_counts)
        has_token = np.repeat(has_sequence, lengths)
        return self._replace(
            ids=self.ids[has_token],
            is_learnt=self.is_learnt[has_token],
            token_starts=starts_of(lengths[has_sequence]),
            sides=self.sides[has_sequence],
            sequence_starts=starts_of(sequence_counts[has_row]),
            keys=self.keys[has_row],
        )


def are_in_span(keys: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    """Return whether each row's hash, as a fraction of its range, is in `span`."""
    places = (keys >> np.uint64(32)) / 2**32
    return (span[0] <= places) & (places < span[1])


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each of these lengths starts if they are laid end to end, followed by their total."""
    return np.concatenate([[0], np.cumsum(lengths)])
