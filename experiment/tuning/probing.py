"""A few steps of the real loop, in a temporary folder, with no validation and no checkpoint."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from experiment.config import ExperimentConfig
from experiment.training.loop import TrainingLoop
from experiment.workflows.throwaway import kept_apart
from experiment.workflows.train import train
from experiment.workflows.train_setup import Setup

Finding = TypeVar("Finding")


class Found(BaseException):
    """Leaves the run before it saves or evaluates anything."""


@dataclass(frozen=True, kw_only=True)
class ProbedLoop(TrainingLoop):
    work: Callable[[], Any]

    def train(self) -> None:
        raise Found(self.work())


def probe(
    config: ExperimentConfig, work: Callable[[Setup, TrainingLoop], Finding], level: str = "warning"
) -> Finding:
    """What `work` returns. It takes the steps that it needs with `take_step`."""
    config.require_training()

    def adapt(setup: Setup, loop: TrainingLoop) -> TrainingLoop:
        return ProbedLoop(**vars(loop), work=lambda: work(setup, loop))

    with tempfile.TemporaryDirectory(prefix="labrig-") as folder:
        overrides = kept_apart(Path(folder)) | {"logger.level": level, "logger.tensorboard": False}
        try:
            train(config.with_overrides(overrides), adapt=adapt)
        except Found as found:
            return found.args[0]
    raise AssertionError("the probed loop always raises")


def take_step(loop: TrainingLoop) -> int:
    """Returns the number of samples in its first batch."""
    if loop.stopper.signal:
        raise KeyboardInterrupt
    loop.epochs.begin_if_due()
    batches = loop.batches.fetch()
    with loop.checkpointer.unsafe_to_save:
        loop.step(batches)
    return batches[0].total
