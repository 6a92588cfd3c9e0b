"""Watching an eager step for what a replay would leave out."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from data.loading.digests import digest
from experiment.training.graphs.cuda import Capturer
from experiment.training.graphs.places import place_of_call
from experiment.training.trainer import Trainer

BUILT_INS = {"print": "prints", "open": "opens a file", "write": "writes to a file"}
FUNCTIONS = {
    logging.Logger.handle.__code__: "logs",
    Trainer.record.__code__: "calls `record`; return the value among the metrics instead",
    Trainer.stop.__code__: "calls `stop`",
    vars(Trainer)["step"].fget.__code__: "reads the step; keep what depends on it in a buffer",
    vars(Trainer)["epoch"].fget.__code__: "reads the epoch; keep what depends on it in a buffer",
}
COLLECTIVES = ("all_", "broadcast", "reduce", "gather", "scatter", "barrier")


@contextmanager
def side_effects(capturer: Capturer) -> Iterator[list[str]]:
    """Once the block has run, the list says what it did on the host, and where."""
    found: list[str] = []

    def note(effect: str | None) -> None:
        if effect and not found:
            found.append(f"{place_of_call()} {effect}")

    @torch.compiler.disable  # or torch.compile would trace it, when it is called amid a compiled model
    def on_call(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            note(BUILT_INS.get(function.__name__))
        elif event == "call":
            code = frame.f_code
            note(FUNCTIONS.get(code))
            if code.co_name.startswith(COLLECTIVES) and code.co_filename.endswith("distributed_c10d.py"):
                note("talks to the other processes")

    generators, profiler = host_generators(capturer.device), sys.getprofile()
    with capturer.noting_waits(lambda: note("waits for the GPU, to read a value or to send one")):
        sys.setprofile(on_call)
        try:
            yield found
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
    for name, state in host_generators(capturer.device).items():
        if state != generators[name]:
            found.append(f"the step draws from {name}; draw with torch, on the GPU")


def host_generators(device: torch.device) -> dict[str, Any]:
    states = {"Python's `random`": random.getstate(), "`numpy.random`": digest(np.random.get_state())}
    if device.type != "cpu":
        states["torch's generator for the CPU"] = digest(torch.get_rng_state())
    return states
