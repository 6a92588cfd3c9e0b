"""The benchmark's training, with a hand-written PyTorch loop."""

import torch
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


def train(steps: int) -> None:
    """Train a new perceptron for this many steps with a hand-written PyTorch loop."""
    model, batches = task.Perceptron(), task.loader()
    optimizer = torch.optim.SGD(model.parameters(), task.RATE)
    step = 0
    logged_losses = []
    for _ in range(task.epochs(steps)):
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            step += 1
            if step % task.LOG_INTERVAL == 0:
                logged_losses.append(loss.item())
