"""The base class of data processes written for DB. Their files import it from this module path."""

from typing import Any

import numpy as np

from concern.config import Configurable
from concern.roles import Sample
from data.processes.base import SampleProcess


class DataProcess(Configurable, SampleProcess):
    """A data process in DB's style: a subclass defines `process(data)`, and sees `image` as float32."""

    def __call__(self, data: Sample) -> Sample:
        """Cast the sample's `image` to float32, as DB's dataset does, and return what `process` gives."""
        if isinstance(data.get("image"), np.ndarray):
            data["image"] = data["image"].astype(np.float32, copy=False)
        return self.process(data)

    def process(self, data: Sample) -> Any:
        """Return the changed sample. Every subclass must define this method."""
        raise NotImplementedError(f"{type(self).__name__} must define process(data)")
