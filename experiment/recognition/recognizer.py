"""What every kind of recogniser does: from the pixels of lines to their text. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

LONGEST_LINE = 400  # in its own heights, which is some 800 characters


class Reading(NamedTuple):
    text: str
    score: float  # the confidence, from 0 to 1


class Recognizer(ABC):
    """A model with its alphabet and its way to prepare a line. Threads may share one."""

    threads = 1  # the lines that are read at once

    def read(self, lines: Sequence[np.ndarray]) -> list[Reading]:
        """Each 8-bit BGR line goes through the model alone, so that no other can change its text."""
        if self.threads == 1 or len(lines) < 2:
            return [self.read_line(line) for line in lines]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(self.read_line, lines))

    @staticmethod
    def refusal(line: np.ndarray) -> str | None:
        """Why the line cannot be read, if so."""
        height, width = line.shape[:2]
        if width <= LONGEST_LINE * height:
            return None
        return f"{width} × {height} pixels is past the limit of {LONGEST_LINE} times a line's height"

    @abstractmethod
    def read_line(self, line: np.ndarray) -> Reading: ...
