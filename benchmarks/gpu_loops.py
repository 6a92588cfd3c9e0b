"""The loops that `gpu` races. Each runs in a process of its own, and takes some steps when its turn comes.

labrig loads its data as the recipe says. The others cycle through batches that are on the GPU already.
"""

import logging
from collections.abc import Iterator
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import labrig
from benchmarks.harness import SHARED
from concern.tensors import to_device
from experiment.config import ExperimentConfig

GPU = torch.device("cuda")
ENDLESS = 10**6


class Task(NamedTuple):
    recipe: str
    overrides: list[str]

    def settings(self) -> list[str]:
        quiet = ["validation.enabled=false", "evaluation.enabled=false", "logger.level=warning"]
        return [f"load_root={SHARED / 'data'}", f"train.steps={ENDLESS}", *quiet, *self.overrides]


class Turn(NamedTuple):
    seconds: float  # a step
    waiting: float  # the share of them in which the GPU had no step to work on


class Turns:
    """Takes `untimed` steps, which use up whatever workers fetched meanwhile, and then `timed` ones."""

    def __init__(self, pipe: Connection, untimed: int, timed: int) -> None:
        self.pipe, self.untimed, self.timed = pipe, untimed, timed
        self.taken = 0
        self.gaps: list[list[torch.cuda.Event]] = []  # from the end of a step to the start of the next

    def mark(self) -> None:
        self.gaps[-1].append(torch.cuda.Event(enable_timing=True))
        self.gaps[-1][-1].record()

    def before_step(self, trainer: Any = None) -> None:
        if self.gaps:
            self.mark()

    def after_step(self, trainer: Any = None) -> None:
        self.taken += 1
        if self.taken <= 3:
            # With the GPU held up, the host gets ahead. What is left of the gap is work on the next batch.
            matrix = torch.ones(8192, 8192, device=GPU)
            matrix @ matrix
        if self.taken == self.untimed + self.timed:
            self.finish_turn()
            return
        self.gaps.append([])
        self.mark()

    def finish_turn(self) -> None:
        self.gaps.append([])
        self.mark()
        torch.cuda.synchronize()
        gaps = [end.elapsed_time(start) for end, start in self.gaps[:-1]]
        total = self.gaps[self.untimed - 1][0].elapsed_time(self.gaps[-1][0])
        waiting = sum(gaps[self.untimed - 1 :]) - self.timed * min(gaps)
        self.pipe.send(Turn(total / self.timed / 1000, waiting / total))
        self.taken, self.gaps = 0, []
        if not self.pipe.recv():
            raise SystemExit


def with_labrig(task: Task, turns: Turns) -> None:
    labrig.load([task.recipe, {"hooks": [turns]}], task.settings()).train()


class Plain:
    """The recipe's model, batches and optimizer, for a loop that is not labrig's."""

    def __init__(self, task: Task) -> None:
        torch.backends.cudnn.benchmark = True
        config = ExperimentConfig(task.recipe, [*task.settings(), "channels_last=false"])
        experiment = config.build(validation=None, evaluation=None)
        self.settings = settings = experiment.train
        self.model = config.build_model(experiment, GPU)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        fetched = settings.data_loader.without_workers().feed(0, training=True).first_epoch()
        batches = [to_device(batch.content, GPU) for batch in islice(fetched, 2)]
        self.batches = [{key: one for key, one in batch.items() if torch.is_tensor(one)} for batch in batches]


def total_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    loss = model(batch)[0]
    return sum(loss.values()) if isinstance(loss, dict) else loss


def by_hand(task: Task, turns: Turns) -> None:
    plain = Plain(task)
    batches, accumulate = cycle(plain.batches), plain.settings.accumulate
    while True:
        turns.before_step()
        plain.optimizer.zero_grad()
        for batch in islice(batches, accumulate):
            with torch.autocast("cuda", torch.bfloat16):
                loss = total_loss(plain.model, batch) / accumulate
            loss.backward()
        nn.utils.clip_grad_norm_(plain.model.parameters(), plain.settings.clip_norm)
        plain.optimizer.step()
        turns.after_step()


def with_lightning(task: Task, turns: Turns) -> None:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    plain = Plain(task)
    accumulate = plain.settings.accumulate
    # Lightning refuses to clip for a fused optimizer under mixed precision.
    optimizer = torch.optim.AdamW(plain.model.parameters(), 1e-4)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = plain.model

        def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
            if index % accumulate == 0:
                turns.before_step()
            return total_loss(self.model, batch)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % accumulate == 0:
                turns.after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

        def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
            return cycle(plain.batches)

    lightning.Trainer(
        max_steps=ENDLESS,
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=accumulate,
        gradient_clip_val=plain.settings.clip_norm,
        barebones=True,
    ).fit(Module())
