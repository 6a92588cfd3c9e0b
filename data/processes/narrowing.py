"""Processes that can leave their floats for later."""

from abc import ABC, abstractmethod

from concern.narrow import widened
from concern.roles import Sample


class Narrowing(ABC):
    """A run of these passes on Narrow values, which are a quarter of the size. Any other sees floats."""

    @abstractmethod
    def narrowly(self, sample: Sample) -> Sample: ...

    def __call__(self, sample: Sample) -> Sample:
        return widened(self.narrowly(sample))
