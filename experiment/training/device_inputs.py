"""Moving a step's batches to the device, and preparing them there for the model."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from concern.tensors import expand_to_floats, host_bytes, map_tensors, move_tensor, to_device
from data.processes.device import DeviceProcesses
from experiment.run.progress import Progress
from experiment.training.seeds import Seeds

LARGE_BYTES = 1 << 20  # For a smaller tensor, switching CUDA streams takes longer than the copy itself.
STEPS_AHEAD = 3  # The host may run this many steps ahead of the GPU.


class DeviceInputs:
    """Moves a step's batches to the device, and applies the transforms in `train.device_processes`."""

    def __init__(
        self, device: torch.device, processes: DeviceProcesses, seeds: Seeds, progress: Progress
    ) -> None:
        """Prepare to move batches to `device`, and to apply the batch transforms `processes` there."""
        self.device = device
        self.processes = processes
        self.seeds = seeds
        self.progress = progress
        self.copier = OverlappedCopier(device) if device.type == "cuda" else None

    def prepare(self, contents: list[Any]) -> list[Any]:
        """Return one step's collated batches on the device, after the transforms in `device_processes`."""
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
        """Return the batches on the GPU. Later kernels wait for the copies to finish."""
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
            self.limit_run_ahead(main)
        with torch.cuda.stream(self.stream):
            copy = move_tensor(tensor, self.device)
        # Without this, a later copy could be given the same memory while the model still reads it.
        copy.record_stream(main)
        return copy

    def limit_run_ahead(self, main: torch.cuda.Stream) -> None:
        """Block if the host is more than STEPS_AHEAD steps ahead of the GPU's `main` CUDA stream.

        Each queued step keeps a batch in GPU memory, so an unlimited lead could exhaust that memory.
        """
        start = torch.cuda.Event(blocking=True)  # A busy wait would take a core from the data workers.
        start.record(main)
        self.step_starts.append(start)
        if len(self.step_starts) > STEPS_AHEAD:
            self.step_starts.popleft().synchronize()
