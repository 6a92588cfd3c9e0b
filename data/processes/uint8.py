"""Processes that can leave their floats for later."""

from abc import ABC, abstractmethod

from concern.imaging.uint8 import to_float
from concern.roles import Sample


class Uint8Process(ABC):
    """A run of these passes on Uint8Array values, which are a quarter of the size. Any other sees floats."""

    @abstractmethod
    def apply_uint8(self, sample: Sample) -> Sample: ...

    def __call__(self, sample: Sample) -> Sample:
        return to_float(self.apply_uint8(sample))
