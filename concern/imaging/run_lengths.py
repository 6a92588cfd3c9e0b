"""Maps that are mostly constant, as runs of equal values, so that a worker has little to send."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

LONGEST_RUN = 2048  # a GPU gives each run to one warp, so a long one would keep the others waiting
RUN_BYTES = 8
ALIGNMENT = 64  # in floats


@dataclass
class PackedMaps:
    """Several stacks of maps in one tensor, since each tensor from a worker costs a handshake."""

    runs: Tensor  # two rows of int32: the lengths, and the bits of the float32 values
    shapes: dict[str, tuple[int, ...]]  # of the stacks, in their order

    @classmethod
    def of(cls, stacks: dict[str, list[np.ndarray]]) -> "PackedMaps | None":
        """Of those stacks that can be packed, if any."""
        packed = {key: runs for key, maps in stacks.items() if (runs := runs_of_all(maps))}
        if not packed:
            return None
        joined = np.concatenate([one for stack in packed.values() for one in stack], axis=1)
        return cls(
            torch.from_numpy(joined), {key: (len(stacks[key]), *stacks[key][0].shape) for key in packed}
        )

    def pin_memory(self) -> "PackedMaps":
        return replace(self, runs=self.runs.pin_memory())

    def to_float(self) -> dict[str, Tensor]:
        lengths, values = self.runs[0], self.runs[1].view(torch.float32)
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        if values.is_cpu:
            flat = torch.from_numpy(np.repeat(values.numpy(), lengths.numpy()))
        else:  # given the size, the host need not wait for it
            flat = values.repeat_interleave(lengths, output_size=sum(sizes))
        parts = zip(self.shapes.items(), flat.split(sizes), strict=True)
        return {key: standing_alone(part).view(shape) for (key, shape), part in parts}


def standing_alone(part: Tensor) -> Tensor:
    """Aligned, since a GPU's sums depend on that, and with a version of its own for autograd to check."""
    return part.clone() if part.storage_offset() % ALIGNMENT else part.data


def runs_of_all(maps: list[np.ndarray]) -> list[np.ndarray] | None:
    """None unless the maps are uint8 or float32, have one shape, and take at most half the space as runs."""
    if not all(one.dtype in (np.uint8, np.float32) and one.shape == maps[0].shape for one in maps):
        return None
    allowed, found = sum(one.nbytes for one in maps) // (2 * RUN_BYTES), []
    for one in maps:
        found.append(runs_of(one.ravel()))
        if (allowed := allowed - found[-1].shape[1]) <= 0:
            return None
    return found


def runs_of(values: np.ndarray) -> np.ndarray:
    bits = values.view(f"u{values.itemsize}")  # so that -0.0 is not 0.0
    is_start = np.empty(len(bits), bool)
    np.not_equal(bits[1:], bits[:-1], out=is_start[1:])
    is_start[::LONGEST_RUN] = True
    starts = np.flatnonzero(is_start)
    runs = np.empty((2, len(starts)), np.int32)
    runs[0, :-1], runs[0, -1:] = starts[1:] - starts[:-1], len(bits) - starts[-1:]
    runs[1].view(np.float32)[:] = values[starts]
    return runs
