"""Passing a sample through a list of data processes."""

from collections.abc import Sequence

import numpy as np

from concern.errors import InputError, naming_file_in_errors
from concern.imaging.uint8_array import with_floats
from concern.roles import Process, Sample
from data.processes.uint8 import Uint8Process
from data.processes.warp import Geometric, apply_warp


def run_processes(processes: Sequence[Process], sample: Sample, rng: np.random.Generator) -> Sample:
    """Apply each data process (transform) to the sample in turn, and return the result.

    The transforms take their random numbers from `sample["rng"]`, which is set to `rng` and removed at the
    end. The result may still contain Uint8Arrays, which are images or masks not yet converted to floats. An
    error names the sample's `filename`.
    """
    with naming_file_in_errors(sample.get("filename")):
        for process in processes:
            sample["rng"] = rng
            sample = run_process(process, sample)
        sample.pop("rng", None)
        return apply_warp(sample)


def run_process(process: Process, sample: Sample) -> Sample:
    """Apply one data process (transform) to a sample, and return the result.

    Built-in transforms defer work: they may leave the image as a Warp (not yet resampled), or arrays as
    Uint8Arrays (not yet converted to floats). The deferred work is done here first, unless `process` accepts
    values in that form.
    """
    if isinstance(process, Uint8Process):
        process.require_keys(sample)
    # A subclass that overrides `__call__` is treated as any other data process, so that its override runs.
    if isinstance(process, Geometric) and type(process).__call__ is Geometric.__call__:
        return process.compose(with_floats(sample))
    if isinstance(process, Uint8Process) and type(process).__call__ is Uint8Process.__call__:
        return process.apply_uint8(apply_warp(sample))
    result = process(with_floats(apply_warp(sample)))
    if not isinstance(result, dict):
        raise InputError(
            f"the process {type(process).__name__} returned {type(result).__name__}; "
            "it must return the sample"
        )
    return result
