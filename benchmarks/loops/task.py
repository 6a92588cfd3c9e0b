"""What all the loops share: the model, the data, and a clock that the model itself keeps."""

import os
import sys
import time

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

BATCH = 32
RATE = 0.01
LOG_INTERVAL = 50
SAMPLES = 9600


class Perceptron(nn.Module):
    """A tiny classifier that tells CLOCK when each forward pass starts, so that all tools are timed alike."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, inputs: Tensor) -> Tensor:
        CLOCK.tick()
        return self.layers(inputs)


class Clock:
    """The number of a model's forward passes, and the times at which the first and the last one started."""

    def __init__(self) -> None:
        self.passes = 0
        self.first = self.last = 0.0
        self.one_step_only = "ONE_STEP_ONLY" in os.environ

    def tick(self) -> None:
        """Note that a forward pass starts.

        If the variable ONE_STEP_ONLY is set, print the time at which the second pass starts, and exit.
        """
        if self.passes and self.one_step_only:
            print("second step at", time.monotonic(), file=sys.__stdout__, flush=True)
            os._exit(0)
        self.passes += 1
        self.last = time.perf_counter()
        self.first = self.first or self.last


CLOCK = Clock()


class Noise:
    """A dataset of random inputs with random labels."""

    def __init__(self) -> None:
        self.inputs, self.labels = torch.randn(SAMPLES, 64), torch.randint(10, (SAMPLES,))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


def loader() -> DataLoader:
    """Return torch's own shuffling loader over a new dataset of noise."""
    return DataLoader(Noise(), BATCH, shuffle=True)


def epochs(steps: int) -> int:
    """Return the number of whole epochs in this many steps."""
    return steps * BATCH // SAMPLES
