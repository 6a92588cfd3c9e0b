"""Forward passes that are made only to observe a model, on a few samples of a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import product
from typing import Any

import torch
from torch import nn

from concern.errors import InputError
from concern.restoring import ModelSnapshot, dry_running
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.loading.feeds import Batch
from experiment.distributed.collectives import Communicates, WithoutCollectives
from experiment.model.forward import autocast, loss_terms
from structure.batch_counts import Reduction
from structure.batch_rows import BatchRows
from structure.broadcasts import BroadcastError, BroadcastTrace
from structure.joined import switch_to_eval, users_module
from structure.label_observer import Inconclusive


class DryPasses:
    """Forward passes on samples of one batch, which leave the model, the batch and the generators unchanged.

    The methods must be called inside `Parallelism.run_alone`.
    """

    def __init__(self, model: nn.Module, batch: Batch, device: torch.device, precision: str) -> None:
        self.model = model
        self.rows = BatchRows(to_device(batch.content, device), max(len(batch.samples), 1))
        self.device = device
        self.precision = precision

    @contextmanager
    def running(self, only_leaves: bool, has_autocast: bool = True) -> Iterator[None]:
        """Run the block as a dry run, with all modules in eval mode or only those that have no children."""
        with dry_running([self.model], self.device), torch.autocast(self.device.type, enabled=False):
            switch_to_eval(self.model, only_leaves)
            with autocast(self.device, self.precision) if has_autocast else nullcontext():
                yield

    def call(self, batch: Any, training: bool = True, seed: int = 0) -> Any:
        """Return the model's result for a batch. Raise Communicates instead of running a collective."""
        seed_globals("dry run", seed, device=self.device)
        with WithoutCollectives():
            return self.model(batch, training=training)

    def fitting_reductions(self) -> list[Reduction] | None:
        """Return the ways to combine the losses of a batch's parts into its loss, or None if untestable.

        Single precision is tried first, since it shows smaller errors and is faster on a CPU. Modules with
        children keep their mode at first, since a model may compute a term only in training mode.
        """
        from structure.cut_check import CutCheck  # Most runs start without it.

        def losses(batch: Any, seed: int) -> dict[str, float]:
            return loss_terms(self.call(batch, seed=seed))

        if not self.rows.is_divisible:
            return None
        for only_leaves, has_autocast in product((True, False), (False, True)):
            with suppress(Inconclusive), self.running(only_leaves, has_autocast):
                return CutCheck(losses, self.rows, ModelSnapshot([self.model]).restore).fitting_reductions()
        return None

    def require_paired(self) -> None:
        """Raise an InputError if the loss broadcasts the outputs against the targets."""
        try:
            with self.running(only_leaves=True):
                call_checking_pairs(self.call, self.rows.small_batch(range(3)), self.model)
        except BroadcastError:
            raise
        except (Exception, Communicates):  # A real failure will recur in the step.
            return

    def require_independent(self, training: bool) -> None:
        """Raise an InputError if `forward(batch, training)` calls a collective in eval mode.

        The processes validate different batches, and different numbers of them. A collective would mix those
        batches, or wait for a process that has none left.
        """
        try:
            with suppress(Exception), self.running(only_leaves=False):
                self.call(self.rows.small_batch(range(2)), training)
        except Communicates as collective:
            raise InputError(
                f"{type(users_module(self.model)).__name__} calls the collective `{collective}` in "
                "validation, where each process scores whole batches alone. Call it only `if self.training`"
            ) from None


def call_checking_pairs(compute_loss: Callable[[Any], Any], batch: Any, model: nn.Module) -> Any:
    """Return `compute_loss(batch)`. Raise BroadcastError if a loss or a metric averages over all pairs."""
    with BroadcastTrace(batch) as trace:
        result = compute_loss(batch)
    # The prediction, which comes second, may be any matrix.
    scores = result[::2] if isinstance(result, tuple | list) else result
    trace.require_paired(scores, f"the loss of {type(users_module(model)).__name__}")
    return result
