"""Datasets whose samples pass through a list of processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from concern.imaging.uint8_array import with_floats
from concern.roles import Process, Sample
from concern.seeding import generator
from data.processes.running import run_processes


class ProcessedDataset(ABC):
    """The loader calls `draw_sample` with a generator that depends on the seed, the epoch and the index."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes = processes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int) -> Sample:
        """The sample before any process."""

    def __getitem__(self, index: int) -> Sample:
        return self.draw_sample(range(len(self))[index], generator(index))

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        return with_floats(run_processes(self.processes, self.load(index), rng))

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Like `draw_sample`, but keeps Uint8Arrays, for a collate function that has `accepts_uint8` set."""
        if type(self).draw_sample is not ProcessedDataset.draw_sample:  # a subclass's override must run
            return self.draw_sample(index, rng)
        return run_processes(self.processes, self.load(index), rng)
