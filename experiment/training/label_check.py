"""Observing, ahead of a run's first update, how the builder's model uses its labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from concern.tensors import to_device
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast
from experiment.training.updater import Updater


class LabelCheck:
    """A hook that passes the first step's batches to some checks, and does nothing at later steps.

    The step's own batches are used, since reading one beforehand could use up a stream or move a dataset's
    generator. All processes do this together, which a sharded model needs.

    Args:
        checks: Each takes a batch, may run the model on it, and raises if a fact must be declared.
    """

    def __init__(
        self, checks: list[Callable[[Any], Any]], updater: Updater, parallelism: Parallelism, precision: str
    ) -> None:
        self.checks = checks
        self.updater = updater
        self.parallelism = parallelism
        self.precision = precision

    def before_step(self, trainer: Any) -> None:
        if self.checks:
            checks, self.checks = self.checks, []
            self.parallelism.run_alone(partial(self.run_checks, checks))

    def run_checks(self, checks: list[Callable[[Any], Any]]) -> None:
        device = self.updater.device
        with autocast(device, self.precision):
            for batch in self.updater.batches:
                for check in checks:
                    check(to_device(batch.content, device))
