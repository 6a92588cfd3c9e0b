"""The base of processes whose images and masks can stay uint8."""

from abc import ABC, abstractmethod

from concern.imaging.uint8_array import with_floats
from concern.roles import Sample


class Uint8Process(ABC):
    """A process that accepts and may return Uint8Arrays.

    A dataset calls `apply_uint8`, and converts to floats only when a process of another kind follows.
    Calling the process directly always gives floats.
    """

    @abstractmethod
    def apply_uint8(self, sample: Sample) -> Sample: ...

    def __call__(self, sample: Sample) -> Sample:
        return with_floats(self.apply_uint8(sample))
