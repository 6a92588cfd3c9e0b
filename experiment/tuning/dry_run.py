"""Dry runs for `labrig find`: a few real training steps in a temporary folder, with no validation or save."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from data.loading.feeds import Batch
from experiment.config import ExperimentConfig
from experiment.training.loop import TrainingLoop
from experiment.workflows.throwaway import isolating_overrides
from experiment.workflows.train import train
from experiment.workflows.train_setup import Setup

Finding = TypeVar("Finding")


class DryRunEnded(BaseException):
    """Raised to end a dry run before it saves or evaluates anything. Its argument is the dry run's result.

    It derives from BaseException, since training responds to an ordinary Exception by saving a checkpoint.
    """


@dataclass(frozen=True, kw_only=True)
class DryRunLoop(TrainingLoop):
    """A training loop that calls `work` instead of training, and then ends the run with the result."""

    work: Callable[[], Any]

    def train(self) -> None:
        """Call `work`, and end the run by raising DryRunEnded with its result."""
        raise DryRunEnded(self.work())


def dry_run(
    config: ExperimentConfig,
    work: Callable[[Setup, TrainingLoop], Finding],
    log_level: str = "warning",
    parent_folder: Path | None = None,
) -> Finding:
    """Build the experiment as for training, call `work` with its setup and loop, and return the result.

    The finders use this to try real training steps. `work` takes the steps that it needs with `fetch_batches`
    and `take_step`. No file is left behind. The run's temporary folder is made in `parent_folder`, if given.
    """
    config.require_training()

    def replace_loop(setup: Setup, loop: TrainingLoop) -> TrainingLoop:
        """Return a copy of the training loop that calls `work` instead of training."""
        return DryRunLoop(**vars(loop), work=lambda: work(setup, loop))

    with tempfile.TemporaryDirectory(prefix="labrig-", dir=parent_folder) as folder:
        overrides = isolating_overrides(Path(folder)) | {
            "logger.level": log_level,
            "logger.tensorboard": False,
        }
        try:
            train(config.with_overrides(overrides), adapt=replace_loop)
        except DryRunEnded as ending:
            return ending.args[0]
    raise AssertionError("a dry run's loop always raises")


def fetch_batches(loop: TrainingLoop) -> list[Batch]:
    """Return the batches of a dry run's next step: one, or several with gradient accumulation.

    Raise KeyboardInterrupt if a stop signal, such as Ctrl-C, has arrived.
    """
    if loop.stopper.signal:
        raise KeyboardInterrupt
    loop.epochs.begin_if_due()
    return loop.batches.fetch()


def take_step(loop: TrainingLoop, batches: list[Batch]) -> None:
    """Train one step on these batches, without the logging, validating or saving that may be due."""
    with loop.checkpointer.unsafe_to_save:
        loop.step(batches)
