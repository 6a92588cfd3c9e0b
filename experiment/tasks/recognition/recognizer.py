"""What every kind of recogniser does: from the pixels of lines to their text. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from concern.imaging.lines import WIDEST_LINE
from structure.recognition.decoding import Reading, decode


class Recognizer(ABC):
    """A model with its alphabet and its way to prepare a line. Threads may share one."""

    def __init__(self, alphabet: Sequence[str], height: int, threads: int = 1) -> None:
        self.alphabet, self.height = alphabet, height
        self.threads = threads  # the lines that are read at once

    def read(self, lines: Sequence[np.ndarray]) -> list[Reading]:
        """Each 8-bit BGR line goes through the model alone, so that no other can change its text."""
        if self.threads == 1 or len(lines) < 2:
            return [self.read_line(line) for line in lines]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(self.read_line, lines))

    def read_line(self, line: np.ndarray) -> Reading:
        return decode(self.log_probabilities(line), self.alphabet)

    def doubt_about(self, line: np.ndarray) -> str | None:
        """Why its text may be wrong, for a warning that starts with the line's name."""
        if line.shape[1] * self.height <= WIDEST_LINE * line.shape[0]:
            return None
        return (
            f"is over {WIDEST_LINE // self.height} times as long as it is high, so it is squeezed to be read"
        )

    @abstractmethod
    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        """Of shape (frames, 1 + characters), with the blank first."""
