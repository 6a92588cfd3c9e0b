"""One sample's image or mask, whose conversion to floats is put off.

`uint8.py` has the same for whole batches. The two are apart because that file needs torch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from concern.imaging.pixels import normalize


@dataclass
class Uint8Array:
    """A mask that is yet to be cast to float32 or, with a `style`, a BGR image yet to be normalised."""

    values: np.ndarray
    style: str | None = None

    def to_float(self) -> Any:
        """Return an image as a normalised tensor, or a mask as a float32 array.

        This is the form that a user's data process or collate function is given.
        """
        if self.style:
            import torch  # It is imported here so that an ONNX file runs without it.

            return torch.from_numpy(normalize(self.values, self.style))
        return self.values.astype(np.float32)


def with_floats(sample: dict[str, Any]) -> dict[str, Any]:
    """Convert every Uint8Array in a sample to floats, in place, and return the sample."""
    for key, value in sample.items():
        if isinstance(value, Uint8Array):
            sample[key] = value.to_float()
    return sample


def unwrap(value: Any) -> Any:
    """Return the array inside a Uint8Array, without converting it. Any other value is returned as it is."""
    return value.values if isinstance(value, Uint8Array) else value
