"""From a step's batches, as the loader gives them, to what the model takes."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from concern.tensors import expand_to_floats, host_bytes, map_tensors, move_tensor, to_device
from data.processes.device import DeviceProcesses
from experiment.run.progress import Progress
from experiment.training.seeds import Seeds

LARGE_BYTES = 1 << 20  # A smaller copy takes the GPU less time than changing CUDA streams takes the host.
STEPS_AHEAD = 3  # how far the host may run ahead of the GPU


class DeviceInputs:
    """Moves a step's batches to the device, and passes them through `train.device_processes`."""

    def __init__(
        self, device: torch.device, processes: DeviceProcesses, seeds: Seeds, progress: Progress
    ) -> None:
        self.device = device
        self.processes = processes
        self.seeds = seeds
        self.progress = progress
        self.copier = OverlappedCopier(device) if device.type == "cuda" else None

    def prepare(self, contents: list[Any]) -> list[Any]:
        """Return the collated batches of one step as the model takes them."""
        if self.copier:
            batches = self.copier(contents)
        else:
            batches = [to_device(content, self.device) for content in contents]
        if self.processes:
            for number, batch in enumerate(batches):
                self.seeds.seed_device_processes(self.progress.step, number)
                batches[number] = self.processes(batch)
        return batches


class OverlappedCopier:
    """Copies large tensors on a CUDA stream of their own, while the GPU is still busy with earlier steps."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.step_starts: deque[torch.cuda.Event] = deque()  # of the latest steps with large tensors
        self.is_copying = False

    def __call__(self, contents: list[Any]) -> list[Any]:
        """Return the batches on the GPU. Work that is queued after this waits until they have arrived."""
        batches = map_tensors(contents, self.copy)
        if self.is_copying:
            self.is_copying = False
            torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return [expand_to_floats(batch) for batch in batches]

    def copy(self, tensor: Tensor) -> Tensor:
        """Start copying one tensor to the GPU: a large one on the side CUDA stream, a small one directly."""
        if host_bytes(tensor) < LARGE_BYTES or tensor.is_nested or tensor.is_quantized:
            return move_tensor(tensor, self.device)
        main = torch.cuda.current_stream(self.device)
        if not self.is_copying:
            self.is_copying = True
            self.keep_pace_with(main)
        with torch.cuda.stream(self.stream):
            copy = move_tensor(tensor, self.device)
        # Without this, a later copy could be given the same memory while the model still reads it.
        copy.record_stream(main)
        return copy

    def keep_pace_with(self, main: torch.cuda.Stream) -> None:
        """Wait if the host is too many steps ahead of the GPU, since each holds a batch in its memory."""
        start = torch.cuda.Event(blocking=True)  # A wait that spins would take a core from the workers.
        start.record(main)
        self.step_starts.append(start)
        if len(self.step_starts) > STEPS_AHEAD:
            self.step_starts.popleft().synchronize()
