"""The base of the built-in datasets, whose samples pass through a list of data processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from concern.imaging.uint8_array import with_floats
from concern.roles import Process, Sample
from concern.seeding import generator
from data.drawing import loader_generator
from data.processes.running import run_processes


class ProcessedDataset(ABC):
    """A dataset that loads a sample and transforms it with `processes`. A subclass defines `load`.

    The loader calls `draw_sample` with a random generator that is seeded from the run's seed, the epoch and
    the index.
    """

    def __init__(self, processes: Sequence[Process]) -> None:
        """Store the data processes (transforms) that each sample passes through, in order."""
        self.processes = processes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int) -> Sample:
        """Return the raw sample at `index`, before any data process has transformed it."""

    def __getitem__(self, index: int) -> Sample:
        """Return a processed sample.

        Its random augmentation is seeded from `index` alone, unless a loader calls this method through a
        subclass's `__getitem__`. The loader's generator is then used.
        """
        return self.draw_sample(range(len(self))[index], loader_generator.get() or generator(index))

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Load a sample and apply the data processes, which take their random numbers from `rng`."""
        return with_floats(run_processes(self.processes, self.load(index), rng))

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Return a sample as `draw_sample` does, but without converting its uint8 images to floats.

        The loader calls this if the collate function has `accepts_uint8` set. The images and masks are then
        converted later, a whole batch at a time.
        """
        if type(self).draw_sample is not ProcessedDataset.draw_sample:  # A subclass's override must run.
            return self.draw_sample(index, rng)
        return run_processes(self.processes, self.load(index), rng)


def load_unprocessed(dataset: Any, index: int, is_unprocessed: Callable[[Any], bool]) -> Any:
    """Return a dataset's sample as it is before any data process, or None if the dataset cannot give that.

    A built-in dataset loads it without its processes. A user's dataset is indexed, and its `load(index)` is
    called only if `is_unprocessed` rejects that sample, since a method of that name may do something else.
    """
    if isinstance(dataset, ProcessedDataset):
        return dataset.load(index)
    sample = dataset[index]
    if is_unprocessed(sample):
        return sample
    return dataset.load(index) if hasattr(dataset, "load") else None
