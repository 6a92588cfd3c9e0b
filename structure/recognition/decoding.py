"""From a recogniser's frames to text. This needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from concern.imaging.lines import clean_text
from structure.recognition.direction import reordered


class Reading(NamedTuple):
    text: str
    score: float  # the mean probability of its characters, or 0 without any


def decode(log_probabilities: np.ndarray, alphabet: Sequence[str]) -> Reading:
    """Takes each frame's likeliest class, from (frames, 1 + characters) with the blank first."""
    best = log_probabilities.argmax(axis=1)
    starts = np.flatnonzero(np.diff(best, prepend=-1))  # a class that repeats is still one character
    peaks = np.maximum.reduceat(log_probabilities.max(axis=1), starts)
    is_character = best[starts] > 0
    text = clean_text(reordered("".join(alphabet[one - 1] for one in best[starts][is_character])))
    return Reading(text, float(np.exp(peaks[is_character]).mean()) if text else 0.0)
