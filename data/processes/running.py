"""Passing a sample through a list of processes."""

from collections.abc import Sequence

import numpy as np

from concern.errors import InputError, naming
from concern.imaging.uint8_array import with_floats
from concern.roles import Process, Sample
from data.processes.uint8 import Uint8Process
from data.processes.warp import Geometric, apply_warp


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
        return process.compose(with_floats(sample))
    if isinstance(process, Uint8Process) and type(process).__call__ is Uint8Process.__call__:
        return process.apply_uint8(apply_warp(sample))
    result = process(with_floats(apply_warp(sample)))
    if not isinstance(result, dict):
        raise InputError(f"the process {name} returned {type(result).__name__}; it must return the sample")
    return result
