"""The base of DB-style processes, where DB has it."""

from typing import Any

import numpy as np

from concern.config import Configurable
from concern.roles import Sample


class DataProcess(Configurable):
    """A subclass defines `process(data)`, and sees `image` as float32, as in DB."""

    def __call__(self, data: Sample) -> Sample:
        if isinstance(data.get("image"), np.ndarray):
            data["image"] = data["image"].astype(np.float32, copy=False)
        return self.process(data)

    def process(self, data: Sample) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define process(data)")
