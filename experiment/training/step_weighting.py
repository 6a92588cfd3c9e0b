"""Settling, at the first step, how the losses of a step's batches are weighted."""

from functools import cached_property, partial

from experiment.distributed.parallelism import Parallelism
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import LossCount
from experiment.model.weighting import LossWeighting
from experiment.training.updater import Updater
from structure.batch_counts import Sum


class StepWeighting:
    """The weighting of the model's loss in the steps of a run.

    Args:
        accumulates: Whether a step may have several batches in one process.
    """

    def __init__(
        self,
        weighting: LossWeighting,
        updater: Updater,
        parallelism: Parallelism,
        precision: str,
        accumulates: bool,
    ) -> None:
        self.weighting = weighting
        self.updater = updater
        self.parallelism = parallelism
        self.precision = precision
        self.accumulates = accumulates

    @cached_property
    def count(self) -> LossCount | Sum | None:
        """What the step's batches are weighted by, as in `LossWeighting.count`.

        All processes must first read this together, during a step, whose first batch is then observed. That
        raises UndeclaredError if no weighting gives the loss of the step's whole batch.
        """
        weighting, updater, group = self.weighting, self.updater, self.parallelism.group
        if not self.accumulates and group.size == 1:
            return None
        passes = partial(DryPasses, weighting.model, updater.first_batch, updater.device, self.precision)
        finding = self.parallelism.run_alone(partial(weighting.observe, passes))
        if not weighting.settle(finding, group, self.accumulates):
            raise weighting.refusal()
        return weighting.count
