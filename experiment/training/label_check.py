"""Checking, before a run's first update, how the model's loss uses its labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from concern.tensors import to_device
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast
from experiment.training.updater import Updater


class LabelCheck:
    """A hook that runs some checks on the batches of the first step, and does nothing at later steps.

    The checks find out, for example, whether the loss shifts its labels. They use the step's own batches,
    since fetching an extra batch could consume an iterable dataset or advance a dataset's random generator.
    All processes run the checks at the same time, as a sharded model requires.

    Args:
        checks: Each takes a batch and may run the model on it. It raises an error if it cannot observe
            something, which the user must then declare in the experiment file.
    """

    def __init__(
        self, checks: list[Callable[[Any], Any]], updater: Updater, parallelism: Parallelism, precision: str
    ) -> None:
        """Store `checks`, functions that run at the first step to see how the loss uses its labels."""
        self.checks = checks
        self.updater = updater
        self.parallelism = parallelism
        self.precision = precision

    def before_step(self, trainer: Any) -> None:
        """Run the checks at the first step, and then discard them."""
        if self.checks:
            checks, self.checks = self.checks, []
            self.parallelism.run_alone(partial(self.run_checks, checks))

    def run_checks(self, checks: list[Callable[[Any], Any]]) -> None:
        """Call each check on each of the current step's batches, on the device and under autocast."""
        device = self.updater.device
        with autocast(device, self.precision):
            for batch in self.updater.batches:
                for check in checks:
                    check(to_device(batch.content, device))
