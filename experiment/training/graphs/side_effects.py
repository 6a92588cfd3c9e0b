"""Finding what an eager step does on the host, which a replay of its kernels would leave out."""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist

from concern.snapshots import GLOBAL_GENERATORS, generator_state
from experiment.training.graphs.cuda import Capturer
from experiment.training.graphs.source_lines import describe_current_line, describe_wait
from experiment.training.trainer import Trainer

# C functions are matched by name, since each kind of file has a `write` of its own. A function that
# only shares such a name makes the step run eagerly, which changes no result.
EFFECTS_OF_BUILT_INS = {
    "print": "prints",
    "open": "opens a file",
    "write": "writes to a file",
    "writelines": "writes to a file",
}


@contextmanager
def recording_side_effects(capturer: Capturer) -> Iterator[list[str]]:
    """Record what the `with` block does on the host that a CUDA graph replay would not repeat.

    The context yields a list, which holds a description of each finding once the block has ended. It lists
    the first GPU sync or call with a side effect, such as `print`, and each host random generator that was
    used.
    """
    effects: list[str] = []
    effects_of_code = effects_of_python_functions()

    def record(effect: str | None) -> None:
        """Note a side effect with the source line that caused it, if it is the first."""
        if effect and not effects:
            effects.append(f"{describe_current_line()} {effect}")

    def record_wait(filename: str, number: int) -> None:
        """Note a GPU sync with the source line that waits, if it is the first side effect."""
        if not effects:
            effects.append(describe_wait(filename, number))

    @torch.compiler.disable  # Otherwise torch.compile would trace it when it is called amid a compiled model.
    def on_call(frame: FrameType, event: str, function: Any) -> None:
        """The `sys.setprofile` callback: record a call if the function is known to have a side effect."""
        if event == "c_call":
            record(EFFECTS_OF_BUILT_INS.get(function.__name__))
        elif event == "call":
            record(effects_of_code.get(frame.f_code))

    earlier_states = host_generator_states(capturer.device)
    earlier_profiler = sys.getprofile()
    with capturer.reporting_waits(record_wait):
        sys.setprofile(on_call)
        try:
            yield effects
        finally:
            sys.setprofile(earlier_profiler if callable(earlier_profiler) else None)
    for name, state in host_generator_states(capturer.device).items():
        if state != earlier_states[name]:
            effects.append(f"the step draws from {name}; draw with torch, on the GPU")


@cache
def effects_of_python_functions() -> dict[CodeType, str]:
    """Return descriptions, by code object, of the Python functions that a CUDA graph replay must not skip."""
    return {
        logging.Logger.handle.__code__: "logs",
        Trainer.record.__code__: "calls `record`; return the value among the metrics instead",
        Trainer.stop.__code__: "calls `stop`",
        vars(Trainer)["step"].fget.__code__: "reads the step; keep what depends on it in a buffer",
        vars(Trainer)["epoch"].fget.__code__: "reads the epoch; keep what depends on it in a buffer",
        **dict.fromkeys(code_that_communicates(), "talks to the other processes"),
    }


def code_that_communicates() -> Iterator[CodeType]:
    """Yield the code of each public function of torch.distributed that may communicate.

    Only the queries, such as `get_rank` and `is_initialized`, are known not to.
    """
    if not dist.is_available():
        return
    for name in dist.distributed_c10d.__all__:
        member = getattr(dist.distributed_c10d, name, None)
        # `isinstance` would make torch's deprecated `reduce_op` give a warning.
        if type(member) is FunctionType and not name.startswith(("get_", "is_")):
            yield inspect.unwrap(member).__code__


def host_generator_states(device: torch.device) -> dict[str, Any]:
    """Return the state of each global random generator that a CUDA graph replay would not advance.

    The keys are the names that messages use for the generators.
    """
    python_generator, numpy_generator, torch_generator = GLOBAL_GENERATORS
    generators = {"Python's `random`": python_generator, "`numpy.random`": numpy_generator}
    if device.type != "cpu":
        generators["torch's generator for the CPU"] = torch_generator
    return {name: generator_state(generator) for name, generator in generators.items()}
