import lightning
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


class Module(lightning.LightningModule):
    def __init__(self, logs: bool) -> None:
        super().__init__()
        self.net, self.logs = task.Perceptron(), logs

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = cross_entropy(self.net(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), task.RATE)


def train(steps: int, barebones: bool = False) -> None:
    options = {"barebones": True} if barebones else {"log_every_n_steps": task.LOG_INTERVAL}
    lightning.Trainer(max_steps=steps, accelerator="cpu", **options).fit(Module(not barebones), task.loader())
