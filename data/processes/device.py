"""Running `train.device_processes`, which each take a whole training batch once it is on the device."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from concern.config.markers import Objection
from concern.errors import InputError
from concern.roles import DeviceProcess
from data.processes.base import SampleProcess

MOVE_TO_DATASET = "list it under the dataset's `processes`"


class DeviceProcesses:
    """The batch transforms in `train.device_processes`, composed into one callable.

    Any transform that is an `nn.Module` is moved to `device`.
    """

    def __init__(self, processes: Sequence[DeviceProcess], device: torch.device) -> None:
        """Store the batch transforms, and move any that is an `nn.Module` to `device`."""
        self.processes = [
            process.to(device) if isinstance(process, torch.nn.Module) else process for process in processes
        ]

    def __len__(self) -> int:
        return len(self.processes)

    def __call__(self, batch: Any) -> Any:
        """Apply each transform to the batch in turn, without gradients, and return the result."""
        with torch.no_grad():
            for process in self.processes:
                batch = run_device_process(process, batch)
        return batch


def run_device_process(process: DeviceProcess, batch: Any) -> Any:
    """Apply one transform from `train.device_processes` to a batch, and return the result.

    If the transform fails or returns None, the error names it. A KeyError for `rng` gets its own advice,
    since it suggests that the transform was written for single samples.
    """
    name = getattr(process, "__name__", type(process).__name__)
    try:
        result = process(batch)
    except Exception as error:
        if isinstance(error, KeyError) and error.args == ("rng",):
            raise InputError(
                f"the device process {name} asks for `rng`, which only a sample has; {MOVE_TO_DATASET}, "
                "or draw from torch's global generator"
            ) from None
        error.add_note(f"while the device process {name} was given a whole batch")
        raise
    if result is None:
        raise InputError(f"the device process {name} returned None; it must return the batch")
    return result


def sample_processes_among(calls: Sequence[Any]) -> Iterator[Objection]:
    """Yield a config error for each entry of `train.device_processes` that transforms single samples.

    `calls` are the planned constructor calls of those entries. This finds a user's subclass of a built-in
    per-sample transform. The built-in classes themselves are already refused by the config check.
    """
    for call in calls:
        component = getattr(call, "component", None)
        if inspect.isclass(component) and issubclass(component, SampleProcess):
            parent = next(base for base in component.__bases__ if issubclass(base, SampleProcess))
            yield Objection(call, f"{call.name} takes one sample, as {parent.__name__} does", MOVE_TO_DATASET)
