"""The benchmark's training, with Accelerate."""

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


def train(steps: int) -> None:
    """Train a new perceptron for this many steps with Accelerate."""
    accelerator = Accelerator(cpu=True)
    model = task.Perceptron()
    optimizer = torch.optim.SGD(model.parameters(), task.RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, task.loader())
    step = 0
    logged_losses = []
    for _ in range(task.epochs(steps)):
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            optimizer.step()
            step += 1
            if step % task.LOG_INTERVAL == 0:
                logged_losses.append(loss.item())
