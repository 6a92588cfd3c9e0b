"""One optimizer update: accumulation, mixed precision, clipping, and skipping what is not finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.optim import Optimizer

from concern.meters import PhaseTimer
from data.feeds import Batch
from experiment.distributed.gradients import Exchanges
from experiment.distributed.group import Group
from experiment.forward import autocast, read_loss
from experiment.kernels import can_skip_on_device, step_unless, take_step
from experiment.outcomes import Outcome, Outcomes, Part
from experiment.settings import TrainSettings


class Updater:
    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        device: torch.device,
        precision: str,
        watch: PhaseTimer,
        group: Group,
    ) -> None:
        self.clip, self.checks = settings.clip_norm, bool(settings.non_finite_limit)
        self.watch = watch
        self.on_cpu = device.type == "cpu"
        self.all_plain, self.found, self.one = True, torch.zeros(()), torch.ones(())
        self.autocast = autocast(device, precision)
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self.exchanges = Exchanges(model) if group.size > 1 else None
        self.outcomes = Outcomes(settings.non_finite_limit, group)
        self.statistics = (self.checks and Statistics(model)) or None

    def update(
        self,
        batches: Sequence[Batch],
        compute: Callable[[Any], Any],
        name: str,
        optimizer: Optimizer,
        step: int,
    ) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        if self.statistics:
            self.statistics.keep()
        outcome = Outcome(step, name, self.accumulate(batches, compute, optimizer))
        losses = [part.values["loss"] for part in outcome.parts]
        if self.exchanges:
            losses = [self.exchanges.finish(optimizer, sum(losses))]
            self.watch.lap("exchange")
        if self.scaler:
            outcome.scale = self.scaler.scale(torch.ones_like(losses[0], dtype=torch.float32))
            self.scaler.unscale_(optimizer)
        self.apply(optimizer, parameters, losses, outcome)
        if self.exchanges:
            self.exchanges.summed = None
        if self.scaler:
            self.scaler.update()
        self.outcomes.add(outcome, at_once=self.on_cpu)
        self.watch.lap("update")

    def accumulate(
        self, batches: Sequence[Batch], compute: Callable[[Any], Any], optimizer: Optimizer
    ) -> list[Part]:
        """Sum gradients, weighting each batch by its share of the step's samples in all processes."""
        samples, parts = sum([batch.total for batch in batches]), []
        for batch in batches:
            with self.autocast:
                result = compute(batch.content)
            loss, values = read_loss(result)
            self.watch.lap("forward")
            share = len(batch.samples) / samples
            loss = loss if share == 1 else loss * share
            if self.exchanges and batch is batches[-1]:
                self.exchanges.expect_last_pass(optimizer)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            parts.append(Part(batch.samples, share, values))
            self.watch.lap("backward")
        return parts

    def apply(self, optimizer: Optimizer, parameters: list[Any], losses: list[Any], outcome: Outcome) -> None:
        """Clip and step, unless a loss or the gradient is not finite."""
        gradients = [one for parameter in parameters if (one := parameter.grad) is not None]
        witnesses = losses  # not finite if anything is not
        if self.clip:
            outcome.norm = total_norm(gradients)
            nn.utils.clip_grads_with_norm_(parameters, self.clip, outcome.norm)
            witnesses = [*losses, outcome.norm] if gradients else losses
        if not self.checks:
            self.scaler.step(optimizer) if self.scaler else take_step(optimizer)
            return
        if gradients and not self.clip:
            witnesses = [*losses, *self.probe(gradients)]
        if can_skip_on_device(optimizer):
            outcome.spoilt = ~torch.stack(witnesses).isfinite().all()
            step_unless(optimizer, outcome.spoilt)
        else:
            outcome.spoilt = not math.isfinite(sum(map(float, witnesses)))
            if not outcome.spoilt:
                take_step(optimizer)
        if self.statistics and outcome.spoilt is not False:
            self.statistics.put_back(outcome.spoilt)

    def probe(self, gradients: list[Tensor]) -> list[Tensor]:
        """Their norm, unless the gradients are known to be finite."""
        if self.on_cpu and self.all_plain:
            # GradScaler's check costs a third of the norm. It sets the flag if it finds something.
            try:
                torch._amp_foreach_non_finite_check_and_unscale_(gradients, self.found, self.one)
            except RuntimeError:  # some are sparse or complex
                self.all_plain = False
            else:
                if not self.found.item():
                    return []
                self.found.zero_()
        return [total_norm(gradients)]

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict() if self.scaler else {}, **self.outcomes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.outcomes.load_state_dict(state)


def total_norm(gradients: list[Tensor]) -> Tensor:
    dense = [one.coalesce().values() if one.is_sparse else one for one in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))) if dense else torch.zeros(())


class Statistics:
    """Norm layers' running statistics, which a pass with NaN in it spoils even if the update is skipped."""

    def __init__(self, model: nn.Module) -> None:
        kinds: dict[tuple[Any, ...], list[Tensor]] = {}
        for module in model.modules():
            for one in module.buffers() if getattr(module, "track_running_stats", False) else ():
                kinds.setdefault((one.dtype, one.device), []).append(one)
        self.groups = list(kinds.values())

    def __bool__(self) -> bool:
        return bool(self.groups)

    def keep(self) -> None:
        self.kept = [_flatten_dense_tensors(group).clone() for group in self.groups]  # one alone is a view

    def put_back(self, spoilt: Any) -> None:
        """`spoilt` may be a tensor, which is not read."""
        for kept, group in zip(self.kept, self.groups, strict=True):
            chosen = kept if spoilt is True else kept.where(spoilt, _flatten_dense_tensors(group))
            torch._foreach_copy_(group, _unflatten_dense_tensors(chosen, group))
