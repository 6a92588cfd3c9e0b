"""Checking, before a run's first update, how the model's loss uses its batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from concern.tensors import to_device
from experiment.distributed.parallelism import Parallelism
from experiment.model.dry_passes import DryPasses, call_checking_pairs
from experiment.model.forward import autocast
from experiment.training.device_step import DeviceStep, Passes
from experiment.training.updater import Updater


class LabelCheck:
    """A hook that runs some checks on the batches of the first step, and does nothing at later steps.

    The checks find out, for example, whether the loss shifts its labels. They use the step's own batches,
    since fetching an extra batch could consume an iterable dataset or advance a dataset's random generator.
    All processes run the checks at the same time, as a sharded model requires.

    Args:
        checks: Each takes a batch and may run the model on it. It raises an error if it cannot observe
            something, which the user must then declare in the experiment file.
        dry_checks: Each takes the DryPasses of the step's first batch, and may raise an error too.
    """

    def __init__(
        self,
        checks: list[Callable[[Any], Any]],
        dry_checks: list[Callable[[DryPasses], None]],
        updater: Updater,
        parallelism: Parallelism,
        precision: str,
    ) -> None:
        """Store the checks, which run at the first step to see how the loss uses its batches."""
        self.checks = checks
        self.dry_checks = dry_checks
        self.updater = updater
        self.parallelism = parallelism
        self.precision = precision
        self.is_done = False

    def before_step(self, trainer: Any) -> None:
        """Run the checks if this is the first step."""
        if not self.is_done:
            self.is_done = True
            self.parallelism.run_alone(partial(self.run_checks, trainer.model))

    def run_checks(self, model: nn.Module) -> None:
        """Call the dry checks, and then each other check on each of the step's batches, under autocast."""
        device = self.updater.device
        for dry_check in self.dry_checks:
            dry_check(DryPasses(model, self.updater.first_batch, device, self.precision))
        with autocast(device, self.precision):
            for batch in self.updater.batches:
                for check in self.checks:
                    check(to_device(batch.content, device))


class PairedStep(DeviceStep):
    """A step that refuses an optimizer's first update if its loss broadcasts outputs against targets.

    It watches the update's own forward passes, so the model runs no more often than it otherwise would.
    """

    def __init__(self, model: nn.Module, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self.check = partial(call_checking_pairs, model=model)
        self.checked_optimizers: set[Optimizer] = set()

    def run_passes(
        self, optimizer: Optimizer, parameters: list[Tensor], compute_loss: Any, *args: Any, **kwargs: Any
    ) -> Passes:
        """Run the passes of a step's batches, and watch them if they are the optimizer's first."""
        if optimizer not in self.checked_optimizers:
            self.checked_optimizers.add(optimizer)
            compute_loss = partial(self.check, compute_loss)
        return super().run_passes(optimizer, parameters, compute_loss, *args, **kwargs)
