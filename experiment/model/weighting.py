"""Deciding how the losses of several batches are combined into the loss of one large batch."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

from concern.errors import UndeclaredError
from experiment.distributed.collectives import Communicates
from experiment.distributed.group import Group
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import LossCount, autocast
from structure.batch_counts import Count, Reduction, Sum
from structure.joined import Joined, is_torch_loss, users_module

log = logging.getLogger("labrig")

# The reductions that fit a process's batch, the name of a collective that the loss calls, or None if the loss
# could not be tested. "known" stands for the model's own `loss_count`, or else the samples.
Finding = list[Reduction | str] | str | None

ADVICE = (
    "If the loss is a mean, give the model a method `loss_count(batch)` that returns its denominator. If "
    "it is meant to be taken over each batch on its own, as a contrastive or a Dice loss may be, set "
    "`structure.builder.loss_over: batch`"
)


class LossWeighting:
    """How a model's batches are weighted when their losses are combined, as declared or observed.

    Args:
        builder: The builder of the model, whose `loss_over` may declare the weighting.

    Attributes:
        count: Returns the number of items that a batch's loss is a mean over. It is a Sum if the losses add
            up, and None for a mean over the samples. It is final once `settle` has been called.
    """

    def __init__(self, model: nn.Module, builder: Any) -> None:
        self.model = model
        self.name = type(users_module(model)).__name__
        self.parts = model.parts if isinstance(model, Joined) else [model]
        self.builder = builder
        self.count: LossCount | Sum | None = getattr(model, "loss_count", None)

    def declaration(self) -> Any:
        """Return the `loss_over` of the builder, the loss or the model, or None if none of them has one.

        A loss over the whole batch may be a module anywhere inside the model.
        """
        for part in (self.builder, *reversed(self.parts)):
            if loss_over := getattr(part, "loss_over", None):
                return loss_over
        is_per_batch = any(getattr(module, "loss_over", None) == "batch" for module in self.model.modules())
        return "batch" if is_per_batch else None

    def observe(self, passes: Callable[[], DryPasses]) -> Finding:
        """Return this process's Finding of how the losses of batches combine.

        The model is run, in the dry passes that `passes` makes, only if nothing declares the answer.
        """
        if any(getattr(part, "loss_count", None) for part in self.parts):
            return ["known"]
        if loss_over := self.declaration():
            return [Sum() if loss_over == "sum" else "known"]
        loss = self.parts[1] if len(self.parts) > 1 else None
        if is_torch_loss(type(loss)) or getattr(loss, "__module__", None) == functional.__name__:
            return [Sum() if getattr(loss, "reduction", None) == "sum" else "known"]
        dry_passes = passes()
        with autocast(dry_passes.device, dry_passes.precision):
            use = self.model.prepare_count(dry_passes.rows.batch) if isinstance(self.model, Joined) else None
        if use and (use.loss_over or not use.is_count_untested):
            return [Sum() if use.loss_over == "sum" else "known"]
        try:
            reductions = dry_passes.fitting_reductions()
        except Communicates as collective:
            return str(collective)
        if reductions is None:
            return ["known"] if use else None
        # If the parts' losses were too alike to tell a count from the samples, the labels' use decides.
        if use and "samples" in reductions and any(isinstance(reduction, Count) for reduction in reductions):
            return ["known"]
        return list(reductions)

    def settle(self, finding: Finding, group: Group, accumulates: bool) -> bool:
        """Set `count` from what all the processes observed, and return False if no weighting is right.

        A loss that gathers from all processes is already that of their whole batch, unless the step
        `accumulates` several. Every process must call this.
        """
        findings = group.all_gather(finding)
        if any(isinstance(rank_finding, str) for rank_finding in findings):
            return not accumulates
        lists = [rank_finding for rank_finding in findings if isinstance(rank_finding, list)]
        if not lists:
            log.info(
                f"batches are weighted by their samples, which a dry run of {self.name} could not verify; "
                "if the loss is no mean over samples, set the builder's `loss_over` or give the model a "
                "`loss_count`"
            )
            return True
        common = [reduction for reduction in lists[0] if all(reduction in others for others in lists[1:])]
        if not common:
            return False
        if isinstance(common[0], Sum):
            log.info(f"the loss of {self.name} is a sum, so the losses of batches are added up")
        elif isinstance(common[0], Count):
            log.info(f"in a dry run, the loss of {self.name} is a mean over {common[0]} items")
        if common[0] != "known":
            self.count = None if isinstance(common[0], str) else common[0]
        return True

    def describe_dependence(self) -> str:
        """Return the warning for a validation loss that has no value for the whole loader."""
        return (
            f"the loss of {self.name} is no mean or sum that labrig can count, so its validation `loss` is "
            f"the mean over the batches, and depends on their size. {ADVICE}"
        )

    def refusal(self) -> UndeclaredError:
        """Return the error for a run that cuts its batches although no weighting of the parts is right."""
        return UndeclaredError(
            "`train.accumulate` and several processes cut a step's batch into parts, but in a dry run, no "
            f"weighting of the parts' losses gave the loss of {self.name} for the whole batch. {ADVICE}"
        )
