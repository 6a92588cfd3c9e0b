import torch
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


def train(steps: int) -> None:
    model, batches = task.Perceptron(), task.loader()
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
