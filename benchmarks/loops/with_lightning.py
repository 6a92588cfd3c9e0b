"""The benchmark's training, with Lightning."""

import lightning
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


class Module(lightning.LightningModule):
    """The perceptron as Lightning needs it. It logs its loss if `logs` is true."""

    def __init__(self, logs: bool) -> None:
        super().__init__()
        self.net = task.Perceptron()
        self.logs = logs

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = cross_entropy(self.net(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), task.RATE)


def train(steps: int, barebones: bool = False) -> None:
    """Train a new perceptron for this many steps with Lightning. With `barebones`, nothing is logged."""
    options = {"barebones": True} if barebones else {"log_every_n_steps": task.LOG_INTERVAL}
    lightning.Trainer(max_steps=steps, accelerator="cpu", **options).fit(Module(not barebones), task.loader())
