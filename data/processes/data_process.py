"""The base class for transforms written for DB (the DBNet authors' project), at DB's module path."""

from typing import Any

import numpy as np

from concern.config import Configurable
from concern.roles import Sample
from data.processes.base import SampleProcess


class DataProcess(Configurable, SampleProcess):
    """A transform written for DB (the DBNet authors' project). A subclass defines `process(data)`."""

    def __call__(self, data: Sample) -> Sample:
        """Cast the sample's `image` to float32, which DB's transforms expect, and call `process`."""
        if isinstance(data.get("image"), np.ndarray):
            data["image"] = data["image"].astype(np.float32, copy=False)
        return self.process(data)

    def process(self, data: Sample) -> Any:
        """Return the changed sample. Every subclass must define this method."""
        raise NotImplementedError(f"{type(self).__name__} must define process(data)")
