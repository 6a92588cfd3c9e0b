"""Datasets whose samples pass through a list of processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from concern.errors import InputError, naming
from concern.imaging.uint8 import to_float
from concern.roles import Process, Sample
from concern.seeding import generator
from data.processes.uint8 import Uint8Process
from data.processes.warp import Geometric, apply_warp


class ProcessedDataset(ABC):
    """The loader calls `draw_sample` with a generator that depends on the seed, the epoch and the index."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes = processes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int) -> Sample:
        """The sample before any process."""

    def __getitem__(self, index: int) -> Sample:
        return self.draw_sample(range(len(self))[index], generator(index))

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        return to_float(run_processes(self.processes, self.load(index), rng))

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Like `draw_sample`, but keeps Uint8Arrays, for a collate function that has `accepts_uint8` set."""
        if type(self).draw_sample is not ProcessedDataset.draw_sample:  # a subclass's override must run
            return self.draw_sample(index, rng)
        return run_processes(self.processes, self.load(index), rng)


def run_processes(processes: Sequence[Process], sample: Sample, rng: np.random.Generator) -> Sample:
    """The result may hold Uint8Array values."""
    with naming(sample.get("filename")):
        for process in processes:
            sample["rng"] = rng
            sample = apply(process, sample)
        sample.pop("rng", None)
        return apply_warp(sample)


def apply(process: Process, sample: Sample) -> Sample:
    """Run one process, first resolving any Warp or Uint8Array that it cannot take."""
    name = type(process).__name__
    if missing := [key for key in getattr(process, "needs", ()) if key not in sample]:
        raise InputError(
            f"{name} needs `{missing[0]}`, but the sample has only {', '.join(sample)}; "
            "check the order of `processes`"
        )
    # A subclass that overrides __call__ is treated as any other process, so that its override runs.
    if isinstance(process, Geometric) and type(process).__call__ is Geometric.__call__:
        return process.compose(to_float(sample))
    if isinstance(process, Uint8Process) and type(process).__call__ is Uint8Process.__call__:
        return process.apply_uint8(apply_warp(sample))
    result = process(to_float(apply_warp(sample)))
    if not isinstance(result, dict):
        raise InputError(f"the process {name} returned {type(result).__name__}; it must return the sample")
    return result
