"""Images and masks that stay in 8 bits until their batch is on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.imaging.pixels import NORMALIZATIONS, normalize, normalize_all


@dataclass
class Narrow:
    """Stands for floats: a mask, or with a `style` a BGR image that is yet to be normalised."""

    values: np.ndarray
    style: str | None = None

    def widened(self) -> Any:
        """As a process of the user's sees it."""
        if self.style:
            return torch.from_numpy(normalize(self.values, self.style))
        return self.values.astype(np.float32)


@dataclass
class NarrowStack:
    """Values of one shape. They are stacked only to cross between processes; widening stacks them anyway."""

    values: Tensor | list[Tensor]
    style: str | None

    @classmethod
    def of(cls, items: Sequence[Any]) -> "NarrowStack | None":
        """None unless all are narrow and alike."""
        if not all(isinstance(one, Narrow) and one.values.dtype == np.uint8 for one in items):
            return None
        if len({(one.style, one.values.shape) for one in items}) > 1:
            return None
        arrays = [np.require(one.values, requirements=["C", "W"]) for one in items]
        in_worker = torch.utils.data.get_worker_info()
        return cls(stacked(arrays) if in_worker else list(map(torch.from_numpy, arrays)), items[0].style)

    def pin_memory(self) -> "NarrowStack":
        return replace(self, values=self.values.pin_memory()) if isinstance(self.values, Tensor) else self

    def widened(self) -> Tensor:
        if self.values[0].is_cpu:  # NumPy asks for huge pages, which makes so large an array far cheaper
            arrays = [one.numpy() for one in self.values]
            return torch.from_numpy(
                normalize_all(arrays, self.style) if self.style else np.stack(arrays, dtype=np.float32)
            )
        values = self.values if isinstance(self.values, Tensor) else torch.stack(self.values)
        if not self.style:
            return values.float()
        planes = values.permute(0, 3, 1, 2)
        planes = planes.flip(1) if NORMALIZATIONS[self.style].channels.step else planes
        means, spreads = constants(self.style, planes.device)
        return planes.to(torch.float32, memory_format=torch.contiguous_format).sub_(means).div_(spreads)


@cache
def constants(style: str, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(one).to(device) for one in NORMALIZATIONS[style][1:]]


def stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    """In a worker, torch stacks straight into shared memory."""
    if torch.utils.data.get_worker_info():
        return torch.utils.data.default_collate([np.ascontiguousarray(one) for one in arrays])
    return torch.from_numpy(np.stack(arrays))


class NarrowBatch(dict[str, Any]):
    """A batch that may hold NarrowStacks. `to_device` turns it into a plain one."""


def narrow_batch(samples: list[dict[str, Any]], keys: Sequence[str]) -> dict[str, Any]:
    """A NarrowStack for each of these keys that allows it, and a list of widened values for every other."""
    lists = {key: [sample[key] for sample in samples] for key in samples[0]}
    stacks = {key: stack for key in keys if (stack := NarrowStack.of(lists[key]))}
    batch = {
        key: stacks.get(key) or [one.widened() if isinstance(one, Narrow) else one for one in items]
        for key, items in lists.items()
    }
    return NarrowBatch(batch) if stacks else batch


def widened(values: dict[str, Any]) -> dict[str, Any]:
    """A sample or a batch with floats in place of all that is narrow."""
    if type(values) is NarrowBatch:
        values = dict(values)
    for key, value in values.items():
        if isinstance(value, Narrow | NarrowStack):
            values[key] = value.widened()
    return values
