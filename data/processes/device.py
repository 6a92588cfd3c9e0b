"""Processes that take a whole training batch, once it is on the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from concern.config.slots import Objection
from concern.errors import InputError
from concern.roles import DeviceProcess

MOVE_IT = "list it under the dataset's `processes`"


class DeviceProcesses:
    def __init__(self, processes: Sequence[DeviceProcess], device: torch.device) -> None:
        self.processes = [one.to(device) if isinstance(one, torch.nn.Module) else one for one in processes]

    def __len__(self) -> int:
        return len(self.processes)

    def __call__(self, batch: Any) -> Any:
        with torch.no_grad():
            for process in self.processes:
                batch = apply(process, batch)
        return batch


def apply(process: DeviceProcess, batch: Any) -> Any:
    name = getattr(process, "__name__", type(process).__name__)
    try:
        result = process(batch)
    except Exception as error:
        if isinstance(error, KeyError) and error.args == ("rng",):
            raise InputError(
                f"the device process {name} asks for `rng`, which only a sample has; {MOVE_IT}, "
                "or draw from torch's global generator"
            ) from None
        error.add_note(f"while the device process {name} was given a whole batch")
        raise
    if result is None:
        raise InputError(f"the device process {name} returned None; it must return the batch")
    return result


def sample_processes_among(calls: Sequence[Any]) -> Iterator[Objection]:
    """A user's subclasses of the processes of a sample. The check knows the built-ins by their role."""
    for call in calls:
        bases = getattr(getattr(call, "component", None), "__mro__", ())
        own = [base for base in bases if base.__module__.startswith(("data.processes.", "data.detection."))]
        if own and not getattr(own[0], "takes_batches", False):
            yield Objection(call, f"{call.name} takes one sample, as {own[0].__name__} does", MOVE_IT)
