"""What all the loops share: the model, the data, and a clock that the model itself keeps."""

import os
import sys
import time

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

BATCH, RATE, LOG_INTERVAL, SAMPLES = 32, 0.01, 50, 9600


class Perceptron(nn.Module):
    """Notes when its passes start, so that every tool is timed by the same means."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, inputs: Tensor) -> Tensor:
        CLOCK.tick()
        return self.layers(inputs)


class Clock:
    def __init__(self) -> None:
        self.passes, self.first, self.last = 0, 0.0, 0.0
        self.one_step_only = "ONE_STEP_ONLY" in os.environ

    def tick(self) -> None:
        if self.passes and self.one_step_only:
            print("second step at", time.monotonic(), file=sys.__stdout__, flush=True)
            os._exit(0)
        self.passes += 1
        self.last = time.perf_counter()
        self.first = self.first or self.last


CLOCK = Clock()


class Noise:
    def __init__(self) -> None:
        self.inputs, self.labels = torch.randn(SAMPLES, 64), torch.randint(10, (SAMPLES,))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


def loader() -> DataLoader:
    return DataLoader(Noise(), BATCH, shuffle=True)


def epochs(steps: int) -> int:
    return steps * BATCH // SAMPLES
