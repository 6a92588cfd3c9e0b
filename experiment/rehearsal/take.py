"""One take of the rehearsal: the real training loop for a few steps, noting what passes through it."""

import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.feeds import Batch
from data.loading.streams.worker_feeds import SplitFeed
from experiment.config import ExperimentConfig
from experiment.rehearsal.attributes import Attribute, attributes_of
from experiment.rehearsal.digests import digest
from experiment.rehearsal.findings import GradientWatch, most_workers, time_needed, unsteady_validation
from experiment.training.loop import TrainingLoop
from experiment.training.stopping import Stopped
from experiment.workflows.train import train
from experiment.workflows.train_setup import Setup

STEPS, STEPS_BEFORE_STOP = 7, 3
VALIDATION_BATCHES = 3


@dataclass
class Take:
    """What was noted. Steps count from 1, and the weights that training starts from are those of step 0."""

    batches: dict[int, str] = field(default_factory=dict)
    weights: dict[int, dict[str, str]] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    at_start: list[Attribute] = field(default_factory=list)
    at_end: list[Attribute] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    time: str = ""
    workers: int = 0
    splits_stream: bool = False  # then the number of workers decides the order


@dataclass(frozen=True, kw_only=True)
class RehearsedLoop(TrainingLoop):
    """Logs each step and validates every other one, whatever the intervals are."""

    setup: Setup
    take: Take
    last_step: int

    def train(self) -> None:
        self.take.weights[self.progress.step] = self.weights()
        self.take.at_start = self.attributes()
        try:
            super().train()
        finally:
            self.take.at_end = self.attributes()

    def step(self, batches: list[Batch]) -> None:
        contents = [to_device(batch.content, CPU) for batch in batches]  # workers send another form
        self.take.batches[self.progress.step + 1] = digest(contents)
        super().step(batches)
        step = self.progress.step
        self.take.weights[step] = self.weights()
        due = ["log", "validate"] if step % 2 == 0 else ["log"]
        due += ["plot"] if step == 2 else []
        if not self.length.is_over(self.progress):
            self.progress.pending = [task for task in self.timetable.intervals if task in due]

    def do_pending_tasks(self) -> None:
        super().do_pending_tasks()
        if self.progress.step == self.last_step:
            self.stop()

    def stop(self) -> None:
        signal.raise_signal(signal.SIGTERM)

    def weights(self) -> dict[str, str]:
        return {name: digest(value) for name, value in self.setup.model.state_dict().items()}

    def attributes(self) -> list[Attribute]:
        return attributes_of(self.setup.config, self.setup.model, self.optimizers.by_name)


class StraightLoop(RehearsedLoop):
    """Also looks for what is worth knowing before a long run."""

    def train(self) -> None:
        gradients = GradientWatch(self.setup.model)
        try:
            super().train()
        except Stopped:
            self.look_around(gradients)
            raise
        self.look_around(gradients)

    def stop(self) -> None:
        """With no signal, which would also cut short the loading in `look_around`."""
        raise Stopped("the rehearsal")

    def look_around(self, gradients: GradientWatch) -> None:
        self.take.warnings += gradients.warnings(self.optimizers.all_parameters())
        warnings, seconds = unsteady_validation(self.setup, self.validator)
        self.take.warnings += warnings
        self.take.time = time_needed(self.setup, self.plain_step, seconds)

    def plain_step(self) -> None:
        TrainingLoop.step(self, self.batches.fetch())


class OnlyOnce(logging.Filter):
    """A rehearsal validates often, and a barely trained model gets the same warning each time."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


def run_take(load: Callable[[], ExperimentConfig], name: str) -> Take:
    """In a process of its own. `name` is `straight`, `stopped` or `resumed`."""
    logging.getLogger("labrig").addFilter(OnlyOnce())
    take = Take()

    def rehearse(setup: Setup, loop: TrainingLoop) -> TrainingLoop:
        for evaluator in filter(None, (setup.validation, setup.evaluation)):
            evaluator.most_batches = VALIDATION_BATCHES
        take.workers = most_workers(setup)
        take.splits_stream = any(isinstance(feed, SplitFeed) for feed in setup.feed.sources())
        first = setup.progress.step
        if name == "stopped":
            steps = STEPS_BEFORE_STOP
            if setup.length.steps:
                steps = min(steps, max((setup.length.steps - first) // 2, 1))
        else:
            steps = STEPS if name == "straight" else STEPS - STEPS_BEFORE_STOP
        loop.optimizers.reported.update(setup.model.parameters())  # the rehearsal says it in its own report
        kind = StraightLoop if name == "straight" else RehearsedLoop
        return kind(**vars(loop), setup=setup, take=take, last_step=first + steps)

    take.rows = train(load(), adapt=rehearse).history
    return take
