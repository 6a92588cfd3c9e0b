"""The training loops that `gpu` compares. Each runs in its own process, and takes some steps in its turn.

labrig loads its data as the recipe says. The other loops cycle through batches that are on the GPU already.
"""

import logging
import time
from collections.abc import Iterator
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import labrig
from concern.tensors import to_device
from experiment.config import ExperimentConfig

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")  # A CPU only serves to try a benchmark's own code.
ENDLESS = 10**6  # No loop reaches this many steps, since it is told to exit before.


class Workload(NamedTuple):
    """A recipe to train, with overrides for it."""

    recipe: str
    overrides: list[str]

    def all_overrides(self) -> list[str]:
        """Return the overrides, after those that make any recipe train quietly and without an end."""
        quiet = ["validation.enabled=false", "evaluation.enabled=false", "logger.level=warning"]
        return [f"train.steps={ENDLESS}", *quiet, *self.overrides]


class Turn(NamedTuple):
    """The mean seconds of a step in one turn, and the share of that time in which the GPU had no work."""

    seconds: float
    idle_share: float


class HostEvent:
    """What a TurnTimer needs of a CUDA event, for a machine without a GPU."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later.time - self.time)


class TurnTimer:
    """A hook that times a loop's steps with CUDA events, and pauses the loop after each turn.

    A turn has `untimed` steps, which use up the batches that workers fetched during the pause, and then
    `timed` steps. Its result is sent through `pipe`.
    """

    def __init__(self, pipe: Connection, untimed: int, timed: int) -> None:
        self.pipe = pipe
        self.untimed = untimed
        self.timed = timed
        self.steps_taken = 0
        # A gap has an event at the end of one step, and then another at the start of the next.
        self.gaps: list[list[Any]] = []

    def record_event(self) -> None:
        """Record a CUDA event, and add it to the latest gap between two steps."""
        self.gaps[-1].append(torch.cuda.Event(enable_timing=True) if HAS_GPU else HostEvent())
        self.gaps[-1][-1].record()

    def before_step(self, trainer: Any = None) -> None:
        """Record the end of the gap since the last step, unless this is the first step of a turn."""
        if self.gaps:
            self.record_event()

    def after_step(self, trainer: Any = None) -> None:
        """Record the start of the gap before the next step, and finish the turn if this step was its last."""
        self.steps_taken += 1
        if self.steps_taken <= 3 and HAS_GPU:
            # While this product keeps the GPU busy, the host gets ahead. The next gap then has no waiting,
            # but only the GPU's work on the next batch.
            matrix = torch.ones(8192, 8192, device=DEVICE)
            matrix @ matrix
        self.gaps.append([])
        self.record_event()
        if self.steps_taken == self.untimed + self.timed:
            self.finish_turn()

    def finish_turn(self) -> None:
        """Send the turn's result, and wait for the answer. Exit if that says to take no further turn."""
        torch.get_device_module(DEVICE).synchronize()
        gaps_ms = [step_end.elapsed_time(step_start) for step_end, step_start in self.gaps[:-1]]
        total_ms = self.gaps[self.untimed - 1][0].elapsed_time(self.gaps[-1][0])
        # The shortest gap has no waiting, so whatever another gap takes beyond it is idle time.
        idle_ms = sum(gaps_ms[self.untimed - 1 :]) - self.timed * min(gaps_ms)
        self.pipe.send(Turn(total_ms / self.timed / 1000, idle_ms / total_ms))
        self.steps_taken = 0
        self.gaps = []
        if not self.pipe.recv():
            raise SystemExit


def with_labrig(workload: Workload, timer: TurnTimer) -> None:
    """Train the workload with labrig, until the timer ends the process."""
    labrig.load([workload.recipe, {"hooks": [timer]}], workload.all_overrides()).train()


class RecipeParts:
    """A recipe's model, two of its batches on the GPU, and an optimizer, for a loop that is not labrig's."""

    def __init__(self, workload: Workload) -> None:
        torch.backends.cudnn.benchmark = True
        config = ExperimentConfig(workload.recipe, [*workload.all_overrides(), "channels_last=false"])
        experiment = config.build(validation=None, evaluation=None)
        self.settings = experiment.train
        self.model = config.build_model(experiment, DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        epoch = self.settings.data_loader.without_workers().feed(0, training=True).first_epoch()
        batches = [to_device(batch.content, DEVICE) for batch in islice(epoch, 2)]
        self.batches = [
            {key: value for key, value in batch.items() if torch.is_tensor(value)} for batch in batches
        ]


def total_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Return the model's loss on a batch, with its terms summed if it has several."""
    loss = model(batch)[0]
    return sum(loss.values()) if isinstance(loss, dict) else loss


def by_hand(workload: Workload, timer: TurnTimer) -> None:
    """Train the workload with a hand-written eager bf16 loop, until the timer ends the process."""
    parts = RecipeParts(workload)
    batches = cycle(parts.batches)
    accumulate = parts.settings.accumulate
    while True:
        timer.before_step()
        parts.optimizer.zero_grad()
        for batch in islice(batches, accumulate):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = total_loss(parts.model, batch) / accumulate
            loss.backward()
        nn.utils.clip_grad_norm_(parts.model.parameters(), parts.settings.clip_norm)
        parts.optimizer.step()
        timer.after_step()


def with_lightning(workload: Workload, timer: TurnTimer) -> None:
    """Train the workload with a barebones Lightning Trainer in bf16, until the timer ends the process."""
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    parts = RecipeParts(workload)
    accumulate = parts.settings.accumulate
    # Lightning refuses to clip for a fused optimizer under mixed precision.
    optimizer = torch.optim.AdamW(parts.model.parameters(), 1e-4)

    class Module(lightning.LightningModule):
        """The recipe's model for Lightning. It tells the timer where each optimizer step starts and ends."""

        def __init__(self) -> None:
            super().__init__()
            self.model = parts.model

        def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
            if index % accumulate == 0:
                timer.before_step()
            return total_loss(self.model, batch)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % accumulate == 0:
                timer.after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

        def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
            return cycle(parts.batches)

    lightning.Trainer(
        max_steps=ENDLESS,
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=accumulate,
        gradient_clip_val=parts.settings.clip_norm,
        barebones=True,
    ).fit(Module())
