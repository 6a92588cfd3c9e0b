"""One sample's image or mask, whose conversion to floats is deferred.

`uint8.py` has the equivalent for whole batches. It is a separate module because it needs torch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from concern.imaging.pixels import normalize


@dataclass
class Uint8Array:
    """A sample's mask or BGR image that is kept as uint8 until `to_float` is called.

    `style` names the normalisation for an image, such as "imagenet". It is None for a mask, which is only
    cast.
    """

    values: np.ndarray
    style: str | None = None

    def to_float(self) -> Any:
        """Return an image as a normalised tensor, or a mask as a float32 array.

        This is the form that a user's data process or collate function is given.
        """
        if self.style:
            import torch  # It is imported here so that ONNX prediction works without torch.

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
