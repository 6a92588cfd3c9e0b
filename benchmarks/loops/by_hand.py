from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


class Indexed:
    """The least that shuffled batches can cost: no loader, and one lookup in each tensor."""

    def __init__(self) -> None:
        self.inputs, self.labels = task.Noise().tensors

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in torch.randperm(task.SAMPLES).split(task.BATCH):
            yield self.inputs[indices], self.labels[indices]


def train(steps: int, batches: Iterable | None = None) -> None:
    model, batches = task.Perceptron(), batches or task.loader()
    optimizer = torch.optim.SGD(model.parameters(), task.RATE)
    step, logged = 0, []
    for _ in range(task.epochs(steps)):
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            step += 1
            if step % task.LOG_INTERVAL == 0:
                logged.append(loss.item())
