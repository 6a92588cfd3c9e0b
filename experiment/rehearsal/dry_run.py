"""One dry run of a rehearsal: the real training loop for a few steps, with a record of what it did."""

import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from concern.digests import digest
from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.feeds import Batch, Feed
from data.loading.streams.split_feed import SplitFeed
from experiment.config import ExperimentConfig
from experiment.rehearsal.attributes import Attribute, snapshot_attributes
from experiment.rehearsal.gradients import GradientRecorder
from experiment.rehearsal.timing import estimate_run_time, largest_worker_count
from experiment.rehearsal.validation import repeat_validation
from experiment.training.loop import TrainingLoop
from experiment.training.stopping import Stopped
from experiment.workflows.train import train
from experiment.workflows.train_setup import Setup

STEPS = 7
STEPS_BEFORE_STOP = 3
VALIDATION_BATCHES = 3

RunName = Literal["straight", "stopped", "resumed"]


@dataclass
class DryRun:
    """The record of one dry run. Steps count from 1, and the initial weights are recorded as step 0."""

    batches: dict[int, int] = field(default_factory=dict)  # A digest of each step's batches.
    weights: dict[int, dict[str, int]] = field(default_factory=dict)  # Digests by step and weight name.
    rows: list[dict[str, Any]] = field(default_factory=list)  # These are the rows of metrics.jsonl.
    attributes_at_start: list[Attribute] = field(default_factory=list)
    attributes_at_end: list[Attribute] = field(default_factory=list)
    worker_count: int = 0
    # Whether an iterable dataset is split among the workers, whose number then decides the order of samples.
    splits_stream: bool = False
    # Only the straight run fills in the rest.
    warnings: list[str] = field(default_factory=list)
    time_estimate: str = ""


@dataclass(frozen=True, kw_only=True)
class RecordingLoop(TrainingLoop):
    """A training loop that fills in `record`, and stops after `last_step`.

    It logs every step and validates every second step, whatever intervals the experiment file sets.
    """

    setup: Setup
    record: DryRun
    last_step: int

    def train(self) -> None:
        """Train, and record the first weights and the components' attributes before and after."""
        self.record.weights[self.progress.step] = self.weight_digests()
        self.record.attributes_at_start = self.attributes()
        try:
            super().train()
        finally:
            self.record.attributes_at_end = self.attributes()

    def step(self, batches: list[Batch]) -> None:
        """Take a step, and record digests of its batches and of the new weights.

        Unless the run is over, the rehearsal's own schedule then decides which periodic actions (log,
        validate, plot) are due.
        """
        # Workers send images in a more compact form than the main process makes, and `to_device` undoes it.
        contents = [to_device(batch.content, CPU) for batch in batches]
        self.record.batches[self.progress.step + 1] = digest(contents, thorough=True)
        super().step(batches)
        step = self.progress.step
        self.record.weights[step] = self.weight_digests()
        if not self.length.is_over(self.progress):
            is_due = {"log": True, "validate": step % 2 == 0, "plot": step == 2}
            self.progress.pending = [action for action in self.timetable.intervals if is_due.get(action)]

    def do_pending_actions(self) -> None:
        """Run the periodic actions that are due, such as logging, and stop if this is `last_step`."""
        super().do_pending_actions()
        if self.progress.step == self.last_step:
            self.stop()

    def stop(self) -> None:
        """Stop the run with SIGTERM, as a job scheduler would, so that it saves a checkpoint as usual."""
        signal.raise_signal(signal.SIGTERM)

    def weight_digests(self) -> dict[str, int]:
        """Return the digest of each entry of the model's state dict."""
        return {name: digest(value, thorough=True) for name, value in self.setup.model.state_dict().items()}

    def attributes(self) -> list[Attribute]:
        return snapshot_attributes(self.setup.config, self.setup.model, self.optimizers.by_name)


class StraightLoop(RecordingLoop):
    """The loop of the uninterrupted dry run. It also checks gradients and validation, and times steps."""

    def train(self) -> None:
        """Train, and then call `run_further_checks`, whether the run was stopped or finished."""
        gradients = GradientRecorder(self.setup.model)
        try:
            super().train()
        except Stopped:
            self.run_further_checks(gradients)
            raise
        self.run_further_checks(gradients)

    def stop(self) -> None:
        """Stop the run without a signal, which would also interrupt data loading in `run_further_checks`."""
        raise Stopped("the rehearsal")

    def run_further_checks(self, gradients: GradientRecorder) -> None:
        """Record warnings about missing gradients and unrepeatable validation, and a run time estimate."""
        gradients.close()
        self.record.warnings += gradients.warnings(self.optimizers.all_parameters())
        warnings, validation_seconds = repeat_validation(self.setup, self.validator)
        self.record.warnings += warnings
        self.record.time_estimate = estimate_run_time(self.setup, self.take_plain_step, validation_seconds)

    def take_plain_step(self) -> None:
        """Fetch the next batches and take a step as a real run does, recording nothing."""
        TrainingLoop.step(self, self.batches.fetch())


class RepeatFilter(logging.Filter):
    """A log filter that lets each message through only once.

    A rehearsal validates often, and a barely trained model gets the same warning each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen_messages
        self.seen_messages.add(record.getMessage())
        return is_new


def record_dry_run(load_config: Callable[[], ExperimentConfig], name: RunName) -> DryRun:
    """Train for a few steps as the dry run called `name`, and return the record of those steps.

    Call this in a subprocess of its own, since it changes the logging and sends the process SIGTERM.
    """
    logging.getLogger("labrig").addFilter(RepeatFilter())
    record = DryRun()
    feeds: list[Feed] = []

    def make_recording_loop(setup: Setup, loop: TrainingLoop) -> TrainingLoop:
        """Return a recording version of the training loop, which scores only a few batches per validation."""
        for evaluator in (setup.validation, setup.evaluation):
            if evaluator:
                evaluator.max_scored_batches = VALIDATION_BATCHES
        record.worker_count = largest_worker_count(setup)
        feeds.append(setup.feed)
        # The rehearsal's own report names the parameters that no optimizer has, so the log need not.
        loop.optimizers.warned_parameters.update(setup.model.parameters())
        loop_class = StraightLoop if name == "straight" else RecordingLoop
        last_step = setup.progress.step + steps_to_take(name, setup)
        return loop_class(**vars(loop), setup=setup, record=record, last_step=last_step)

    record.rows = train(load_config(), adapt=make_recording_loop).history
    # Whether a stream is split is known only once it has been read.
    record.splits_stream = any(isinstance(feed, SplitFeed) for feed in feeds[0].dataset_feeds())
    return record


def steps_to_take(name: RunName, setup: Setup) -> int:
    """Return how many steps a dry run takes. A short run is stopped halfway, to leave something to resume."""
    if name == "straight":
        return STEPS
    if name == "resumed":
        return STEPS - STEPS_BEFORE_STOP
    if not setup.length.steps:
        return STEPS_BEFORE_STOP
    half_of_the_rest = (setup.length.steps - setup.progress.step) // 2
    return min(STEPS_BEFORE_STOP, max(half_of_the_rest, 1))
