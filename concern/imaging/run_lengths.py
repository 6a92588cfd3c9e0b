"""Run-length encoding of target maps that are mostly constant, so that data workers have less to send."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

MAX_RUN_LENGTH = 2048  # A GPU gives each run to one warp, so a longer run would keep the other warps waiting.
RUN_BYTES = 8  # A run is an int32 length and a float32 value.
ALIGNMENT = 64  # A decoded tensor starts at a multiple of this many floats.


@dataclass
class PackedMaps:
    """Several of a batch's target maps, such as segmentation masks, run-length encoded into one tensor.

    They share one tensor because each tensor that a worker sends costs a handshake with the main process.
    """

    runs: Tensor  # It has two rows of int32: the runs' lengths, and the bits of their float32 values.
    shapes: dict[str, tuple[int, ...]]  # These are the shapes of the stacked maps, in the order of `runs`.

    @classmethod
    def of(cls, maps_by_key: dict[str, list[np.ndarray]]) -> "PackedMaps | None":
        """Run-length encode the maps of each key for which that saves enough space (see `encode_maps`).

        `maps_by_key` has one map per sample under each key. The result's `shapes` says which keys were
        packed. If none was, the result is None.
        """
        all_runs: list[np.ndarray] = []
        shapes = {}
        for key, maps in maps_by_key.items():
            if runs := encode_maps(maps):
                all_runs += runs
                shapes[key] = (len(maps), *maps[0].shape)
        if not shapes:
            return None
        return cls(torch.from_numpy(np.concatenate(all_runs, axis=1)), shapes)

    def pin_memory(self) -> "PackedMaps":
        """Return a copy in pinned memory. torch's DataLoader calls this method."""
        return replace(self, runs=self.runs.pin_memory())

    def to_float(self) -> dict[str, Tensor]:
        """Decode the maps on their current device, and return a stacked float32 tensor for each key."""
        lengths, values = self.runs[0], self.runs[1].view(torch.float32)
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        if values.is_cpu:
            flat = torch.from_numpy(np.repeat(values.numpy(), lengths.numpy()))
        else:  # Giving `output_size` avoids a GPU sync to add up the lengths.
            flat = values.repeat_interleave(lengths, output_size=sum(sizes))
        parts = zip(self.shapes.items(), flat.split(sizes), strict=True)
        return {key: make_independent(part).view(shape) for (key, shape), part in parts}


def make_independent(view: Tensor) -> Tensor:
    """Return a view of a larger tensor in a form that behaves like a newly allocated tensor.

    The view is copied if its memory is not aligned, since alignment affects the order, and so the rounding,
    of a GPU's sums. Either way it gets its own version counter, so that autograd does not object when a
    neighbouring view changes in place.
    """
    return view.clone() if view.storage_offset() % ALIGNMENT else view.data


def encode_maps(maps: list[np.ndarray]) -> list[np.ndarray] | None:
    """Return the run-length encoding of each map, or None if the maps are not worth encoding.

    They are worth encoding if they are uint8 or float32, have the same shape, and shrink to under half their
    size.
    """
    if not all(array.dtype in (np.uint8, np.float32) and array.shape == maps[0].shape for array in maps):
        return None
    remaining_run_budget = sum(array.nbytes for array in maps) // (2 * RUN_BYTES)
    encoded_maps = []
    for array in maps:
        runs = encode_runs(array.ravel())
        remaining_run_budget -= runs.shape[1]
        if remaining_run_budget <= 0:
            return None
        encoded_maps.append(runs)
    return encoded_maps


def encode_runs(values: np.ndarray) -> np.ndarray:
    """Run-length encode a flat array as an int32 array of shape (2, runs).

    Row 0 holds the run lengths. Row 1 holds the values as float32, reinterpreted as int32.
    """
    bits = values.view(f"u{values.itemsize}")  # Comparing bits keeps -0.0 apart from 0.0.
    is_start = np.empty(len(bits), bool)
    np.not_equal(bits[1:], bits[:-1], out=is_start[1:])
    is_start[::MAX_RUN_LENGTH] = True
    starts = np.flatnonzero(is_start)
    runs = np.empty((2, len(starts)), np.int32)
    runs[0, :-1] = starts[1:] - starts[:-1]
    runs[0, -1:] = len(bits) - starts[-1:]
    runs[1].view(np.float32)[:] = values[starts]
    return runs
