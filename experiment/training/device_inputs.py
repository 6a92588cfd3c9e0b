"""From a step's batches, as the loader gives them, to what the model takes."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from concern.tensors import expanded, host_bytes, map_tensors, moved, to_device
from data.processes.device import DeviceProcesses
from experiment.run.progress import Progress
from experiment.training.seeds import Seeds

LARGE_BYTES = 1 << 20  # a smaller copy takes the GPU less time than a change of stream takes the host
STEPS_AHEAD = 3


class DeviceInputs:
    def __init__(
        self, device: torch.device, processes: DeviceProcesses, seeds: Seeds, progress: Progress
    ) -> None:
        self.device = device
        self.processes = processes
        self.seeds = seeds
        self.progress = progress
        self.copier = OverlappedCopier(device) if device.type == "cuda" else None

    def prepare(self, contents: list[Any]) -> list[Any]:
        batches = self.copier(contents) if self.copier else [to_device(one, self.device) for one in contents]
        if self.processes:
            for place, batch in enumerate(batches):
                self.seeds.seed_device_processes(self.progress.step, place)
                batches[place] = self.processes(batch)
        return batches


class OverlappedCopier:
    """Copies large tensors on a stream of their own, while the GPU is still busy with earlier steps."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.step_starts: deque[torch.cuda.Event] = deque()  # of the latest steps with large tensors
        self.is_copying = False

    def __call__(self, contents: list[Any]) -> list[Any]:
        batches = map_tensors(contents, self.copy)
        if self.is_copying:
            self.is_copying = False
            torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return [expanded(batch) for batch in batches]

    def copy(self, tensor: Tensor) -> Tensor:
        if host_bytes(tensor) < LARGE_BYTES or tensor.is_nested or tensor.is_quantized:
            return moved(tensor, self.device)
        main = torch.cuda.current_stream(self.device)
        if not self.is_copying:
            self.is_copying = True
            self.keep_pace_with(main)
        with torch.cuda.stream(self.stream):
            copy = moved(tensor, self.device)
        copy.record_stream(main)  # or a later copy could be given its memory while the model still reads it
        return copy

    def keep_pace_with(self, main: torch.cuda.Stream) -> None:
        """Each step that the host is ahead holds a batch in the GPU's memory."""
        start = torch.cuda.Event(blocking=True)  # a wait that spins would take a core from the workers
        start.record(main)
        self.step_starts.append(start)
        if len(self.step_starts) > STEPS_AHEAD:
            self.step_starts.popleft().synchronize()
