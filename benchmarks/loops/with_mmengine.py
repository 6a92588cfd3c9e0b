"""The benchmark's training, with MMEngine."""

from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


class Model(BaseModel):
    """The perceptron as MMEngine needs it, with a `forward` that returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.net = task.Perceptron()

    def forward(self, inputs: Tensor, labels: Tensor, mode: str) -> dict[str, Tensor]:
        return {"loss": cross_entropy(self.net(inputs), labels)}


def train(steps: int) -> None:
    """Train a new perceptron for this many steps with MMEngine."""
    Runner(
        Model(),
        "mmengine",
        train_dataloader=task.loader(),
        optim_wrapper={"optimizer": {"type": "SGD", "lr": task.RATE}},
        train_cfg={"by_epoch": True, "max_epochs": task.epochs(steps)},
        default_hooks={"logger": {"type": "LoggerHook", "interval": task.LOG_INTERVAL}},
    ).train()
