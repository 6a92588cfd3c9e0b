"""The base of data processes that let images and masks stay in uint8."""

from abc import ABC, abstractmethod
from typing import ClassVar

from concern.errors import InputError
from concern.imaging.uint8_array import with_floats
from concern.roles import Sample
from data.processes.base import SampleProcess


class Uint8Process(SampleProcess, ABC):
    """A data process whose input and output may contain Uint8Arrays: images not yet converted to floats.

    A dataset calls `apply_uint8`, and converts to floats only when a data process of another kind follows.
    Calling the object directly always gives floats.
    """

    input_keys: ClassVar[tuple[str, ...]] = ()  # An earlier data process must have added these keys.

    @abstractmethod
    def apply_uint8(self, sample: Sample) -> Sample:
        """Transform the sample and return it. Its images and masks may stay in uint8, as Uint8Arrays."""

    def __call__(self, sample: Sample) -> Sample:
        """Return the changed sample, with every Uint8Array in it converted to floats."""
        return with_floats(self.apply_uint8(sample))

    def require_keys(self, sample: Sample) -> None:
        """Raise an InputError if the sample lacks any of the `input_keys` that this data process reads."""
        for key in self.input_keys:
            if key not in sample:
                raise InputError(
                    f"{type(self).__name__} needs `{key}`, but the sample has only {', '.join(sample)}; "
                    "check the order of `processes`"
                )
