"""Timing the training steps of a dry run, in turns between which the run pauses."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from data.loading.worker_processes import PREFETCHED_BATCHES, usable_cores
from experiment.model.blocks import choose_blocks
from experiment.training.compiling import MANY_BLOCKS
from experiment.training.loop import TrainingLoop
from experiment.tuning.dry_run import fetch_batches, take_step
from experiment.workflows.train_setup import Setup

# The first steps pay for starting workers and compiling, and on a GPU for capturing graphs.
WARM_UP_STEPS, GPU_WARM_UP_STEPS = 4, 8
TURN_SECONDS = 0.25
MIN_TURN_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What a built experiment says about the settings that are worth trying."""

    device: str  # the type of the device, such as "cuda"
    half_precision: str  # the 16-bit precision that suits the device
    steps: int | None  # the length of the real run, if it is known
    workers: dict[str, int]  # each training loader's `num_workers`, by the path of that key
    precision: str
    has_convolutions: bool
    has_many_blocks: bool
    channels_last: bool
    is_compiled: bool
    cuda_graph: bool


class WarmUp(NamedTuple):
    """The outcome of a run's first steps."""

    seconds: float
    step_seconds: float  # the time of one of the last steps
    losses: list[dict[str, float]]  # for each step, its total losses by name; none if it was skipped
    digest: str  # a hash of those losses and of the weights that they led to
    is_finite: bool


class Turn(NamedTuple):
    """The outcome of one turn."""

    step_seconds: float
    data_share: float  # the fraction of that time that was spent on the batches
    is_finite: bool


def facts_of(setup: Setup) -> RunFacts:
    """Return the facts about a built experiment that decide which settings are tried."""
    experiment, settings, device = setup.experiment, setup.settings, setup.device
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    workers = {}
    for name, loader in settings.data_loader.by_name().items():
        if loader.dataset is not None:
            path = f"train.data_loader.loaders.{name}" if name else "train.data_loader"
            workers[f"{path}.num_workers"] = min(loader.num_workers, usable_cores())
    return RunFacts(
        device=device.type,
        half_precision="fp16" if lacks_bf16 else "bf16",
        steps=None if setup.length.steps is None else setup.length.steps - setup.progress.step,
        workers=workers,
        precision=experiment.precision,
        has_convolutions=any(
            isinstance(module, nn.Conv2d | nn.ConvTranspose2d) for module in setup.model.modules()
        ),
        has_many_blocks=len(choose_blocks(setup.model, True)) >= MANY_BLOCKS,
        channels_last=experiment.channels_last,
        is_compiled=bool(settings.compile),
        cuda_graph=settings.cuda_graph,
    )


def time_steps(
    take_steps: Callable[[int], None],
    mark: Callable[[], tuple[float, float]],
    prefetched_steps: int,
    step_seconds: float,
) -> tuple[float, float]:
    """Take one turn, and return the seconds of a step and the fraction of them that was spent on batches.

    Workers fill their queues while a run is paused, so the first steps of a turn are quicker than a real
    run's. They are not timed, and the timed steps outnumber them.

    Args:
        mark: Waits for the device, and returns the time and the seconds spent on batches so far.
        prefetched_steps: The number of steps whose batches may be waiting.
        step_seconds: The expected time of a step.
    """
    take_steps(math.ceil(1.5 * prefetched_steps))
    steps = max(math.ceil(TURN_SECONDS / step_seconds), 2 * prefetched_steps, MIN_TURN_STEPS)
    start, data_at_start = mark()
    take_steps(steps)
    end, data_at_end = mark()
    return (end - start) / steps, (data_at_end - data_at_start) / (end - start)


class StepTimer:
    """Takes and times the steps of a dry run. `warm_up` comes first, and then any number of turns."""

    def __init__(self, setup: Setup, loop: TrainingLoop) -> None:
        self.setup = setup
        self.loop = loop
        self.facts = facts_of(setup)
        self.step_seconds = math.inf
        self.first_batch_seconds = math.inf

    def take_steps(self, count: int) -> None:
        for _ in range(count):
            if self.loop.length.is_over(self.loop.progress):
                # A short run is timed beyond its end, where a schedule may fail. The rates stay as they are.
                self.loop.optimizers.rate_driver.distinct_schedules.clear()
            take_step(self.loop, fetch_batches(self.loop))

    def mark(self) -> tuple[float, float]:
        """Wait for the device, and return the time and the seconds that the loop has spent on batches."""
        device = self.setup.device
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter(), self.setup.timer.seconds["data"]

    def take_losses(self) -> tuple[dict[str, float], bool]:
        """Return the mean total losses since the last call, and whether all the updates have been finite."""
        metrics = self.loop.updater.metrics
        means = metrics.take_means()
        losses = {name: mean for name, mean in means.items() if name.rpartition("/")[2] == "loss"}
        return losses, not metrics.skipped and all(map(math.isfinite, losses.values()))

    def warm_up(self) -> WarmUp:
        """Take the run's first steps, which are the same steps whatever the settings, and describe them."""
        marks = [self.mark()]
        outcomes = []
        for _ in range(GPU_WARM_UP_STEPS if self.facts.device == "cuda" else WARM_UP_STEPS):
            self.take_steps(1)
            outcomes.append(self.take_losses())
            marks.append(self.mark())
        self.first_batch_seconds = marks[1][1] - marks[0][1]
        self.step_seconds = (marks[-1][0] - marks[-3][0]) / 2
        losses = [step_losses for step_losses, _ in outcomes]
        digest = hashlib.sha256(repr(losses).encode())
        for parameter in self.setup.model.parameters():
            if parameter.requires_grad:
                digest.update(parameter.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        is_finite = all(is_step_finite for _, is_step_finite in outcomes)
        return WarmUp(marks[-1][0] - marks[0][0], self.step_seconds, losses, digest.hexdigest(), is_finite)

    def prefetched_steps(self) -> int:
        """Return how many steps after a pause may be too quick, since workers have their batches ready.

        That is none if the workers easily keep up with the steps, as the time of their first batch shows. A
        slow model with many workers then needs no long turns.
        """
        workers = sum(self.facts.workers.values())
        if self.setup.feed.has_indices and len(self.facts.workers) == 1:
            accumulate = self.setup.settings.accumulate
            if 2 * self.first_batch_seconds * accumulate < workers * self.step_seconds:
                return 0
        return math.ceil(PREFETCHED_BATCHES * workers / self.setup.settings.accumulate)

    def take_turn(self) -> Turn:
        """Time some steps, and return once the workers are idle, so that the other run has the machine."""
        prefetched_steps = self.prefetched_steps()
        if self.step_seconds < TURN_SECONDS:
            self.take_steps(1)  # The other run's turn has left the caches cold, which a short step notices.
        self.step_seconds, data_share = time_steps(
            self.take_steps, self.mark, prefetched_steps, self.step_seconds
        )
        _, is_finite = self.take_losses()
        # The workers are still refilling their queues, which would slow the other run's turn.
        time.sleep(prefetched_steps * self.step_seconds * min(2 * data_share, 1))
        return Turn(self.step_seconds, data_share, is_finite)
