"""Finding, on a CPU, the calls for which the host would have to wait if the tensors were on a GPU."""

import inspect
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from experiment.training.device_step import DeviceStep

aten = torch.ops.aten
# These return a value to the host, or a tensor whose shape depends on values.
WAITING_OPERATORS = {
    *(aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim),
    aten.unique_consecutive,
}
# On a CPU these run no operator.
WAITING_METHODS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}
MODE_FILES = {"waits.py", "simulated_graphs.py", "_compile.py", "eval_frame.py", "_ops.py", "overrides.py"}


def calling_line():
    """Return the file and the line number of the call that a mode has intercepted."""
    frames = traceback.walk_stack(inspect.currentframe())
    lines = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next(line for line in lines if Path(line[0]).name not in MODE_FILES)


def waits(operator, arguments, keywords):
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if operator is aten.repeat_interleave.Tensor:
        return keywords.get("output_size") is None
    return operator.overloadpacket in WAITING_OPERATORS


class WatchedOperators(TorchDispatchMode):
    def __init__(self, on_wait):
        super().__init__()
        self.on_wait, self.operators = on_wait, []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.operators.append(operator)
        if waits(operator, arguments, keywords or {}):
            self.on_wait(*calling_line())
        return operator(*arguments, **(keywords or {}))


class WatchedCalls(TorchFunctionMode):
    def __init__(self, on_wait):
        super().__init__()
        self.on_wait = on_wait

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function in WAITING_METHODS or (function is torch.tensor and keywords.get("device")):
            self.on_wait(*calling_line())
        return function(*arguments, **keywords)


@contextmanager
def reporting_waits(on_wait):
    """Call `on_wait(filename, line_number)` at each wait in the block. Yield the operators that it runs."""
    with WatchedCalls(on_wait), WatchedOperators(on_wait) as mode:
        yield mode.operators


def as_if_captured(is_captured=True):
    """Return a context in which libraries that ask are told whether a CUDA graph is being captured."""
    return patch.object(torch.cuda, "is_current_stream_capturing", lambda: is_captured)


@dataclass
class WatchedStep:
    """The operators of one step's forward and backward passes, and `file:line` for each wait among them."""

    operators: list = field(default_factory=list)
    waits: list = field(default_factory=list)


@contextmanager
def watching_steps(is_captured=False):
    """Yield a list that gets a WatchedStep for each update of the runs that the block trains.

    with watching_steps() as watched:
        train(...)
    with watching_steps(is_captured=True) as captured:
        train(...)
    assert not watched[-1].waits and watched[-1].operators == captured[-1].operators
    """
    steps, run_passes = [], DeviceStep.run_passes

    def watched_passes(*arguments, **keywords):
        step = WatchedStep()
        steps.append(step)
        with (
            as_if_captured(is_captured),
            reporting_waits(lambda filename, number: step.waits.append(f"{filename}:{number}")) as operators,
        ):
            step.operators = operators
            return run_passes(*arguments, **keywords)

    with patch.object(DeviceStep, "run_passes", watched_passes):
        yield steps
