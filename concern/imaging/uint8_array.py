"""One sample's image or mask, still in uint8. `uint8.py` has its way through a batch, which needs torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from concern.imaging.pixels import normalize


@dataclass
class Uint8Array:
    """A mask yet to be cast to float32 or, with a `style`, a BGR image yet to be normalised."""

    values: np.ndarray
    style: str | None = None

    def to_float(self) -> Any:
        """The value that a user's own process or collate function is given."""
        if self.style:
            import torch  # here, so that an ONNX file runs without it

            return torch.from_numpy(normalize(self.values, self.style))
        return self.values.astype(np.float32)


def with_floats(sample: dict[str, Any]) -> dict[str, Any]:
    """Convert every Uint8Array in a sample, in place."""
    for key, value in sample.items():
        if isinstance(value, Uint8Array):
            sample[key] = value.to_float()
    return sample
