"""Turning a recogniser's output into text. This needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from concern.imaging.direction import spoken_order, swap_brackets
from concern.imaging.lines import clean_text


class Reading(NamedTuple):
    """The text that was read in one line, and the mean probability of its characters, or 0 if it has none."""

    text: str
    score: float


def decode(log_probabilities: np.ndarray, alphabet: Sequence[str], mirrors_brackets: bool = True) -> Reading:
    """Return a line's text and score by greedy CTC decoding.

    That takes the likeliest class of each frame (time step), merges repeated classes, and drops the blanks.
    `log_probabilities` has the shape (frames, 1 + characters), with the blank as its first class. The score
    is the mean of each character's peak probability. `mirrors_brackets` says whether the model gives a
    bracket in right-to-left text as it is printed, and not as it is spoken.
    """
    classes = log_probabilities.argmax(axis=1)
    run_starts = np.flatnonzero(np.diff(classes, prepend=-1))
    run_classes = classes[run_starts]
    run_peaks = np.maximum.reduceat(log_probabilities.max(axis=1), run_starts)
    is_character = run_classes > 0
    text_from_the_left = "".join(alphabet[class_index - 1] for class_index in run_classes[is_character])
    text = clean_text(
        spoken_order(text_from_the_left if mirrors_brackets else swap_brackets(text_from_the_left))
    )
    return Reading(text, float(np.exp(run_peaks[is_character]).mean()) if text else 0.0)
