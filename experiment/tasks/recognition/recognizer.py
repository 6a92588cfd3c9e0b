"""What every kind of recogniser does to turn the pixels of lines into their text.

Nothing here needs torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from concern.imaging.lines import WIDEST_LINE
from structure.recognition.decoding import Reading, decode


class Recognizer(ABC):
    """A model with its alphabet and its way to prepare a line. Threads may share one.

    Args:
        alphabet: The character of each class after the blank.
        height: The height in pixels to which a line is scaled.
        threads: How many lines are read at once.
    """

    def __init__(self, alphabet: Sequence[str], height: int, threads: int = 1) -> None:
        self.alphabet = alphabet
        self.height = height
        self.threads = threads

    def read(self, lines: Sequence[np.ndarray]) -> list[Reading]:
        """Return the text and the score of each 8-bit BGR line.

        Each line goes through the model alone, so that no other line can change its text.
        """
        if self.threads == 1 or len(lines) < 2:
            return [self.read_line(line) for line in lines]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(self.read_line, lines))

    def read_line(self, line: np.ndarray) -> Reading:
        return decode(self.log_probabilities(line), self.alphabet)

    def doubt_about(self, line: np.ndarray) -> str | None:
        """Return why a line's text may be wrong, as the end of a sentence about the line, or else None."""
        if line.shape[1] * self.height <= WIDEST_LINE * line.shape[0]:
            return None
        return (
            f"is over {WIDEST_LINE // self.height} times as long as it is high, so it is squeezed to be read"
        )

    @abstractmethod
    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        """Return an 8-bit BGR line's log-probabilities, as (frames, 1 + characters) with the blank first."""
