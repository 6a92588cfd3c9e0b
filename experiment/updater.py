"""One optimizer update: accumulation, mixed precision, clipping, and skipping what is not finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.optim import Optimizer

from concern.meters import Stopwatch
from data.feeds import Batch
from experiment.distributed.gradients import Exchanges
from experiment.distributed.group import Group
from experiment.forward import autocast, read_loss
from experiment.kernels import can_skip_on_device, step_unless
from experiment.outcomes import Outcome, Outcomes, Part
from experiment.settings import TrainSettings


class Updater:
    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        device: torch.device,
        precision: str,
        watch: Stopwatch,
        group: Group,
    ) -> None:
        self.clip, self.checks = settings.clip_norm, bool(settings.non_finite_limit)
        self.watch = watch
        self.on_cpu = device.type == "cpu"
        self.autocast = autocast(device, precision)
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self.exchanges = Exchanges(model) if group.size > 1 else None
        self.outcomes = Outcomes(settings.non_finite_limit, group)
        self.statistics = Statistics(model) if self.checks else None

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
        norms = gradient_norms(parameters) if self.clip or self.checks else []
        if self.clip:
            outcome.norm = torch.linalg.vector_norm(torch.stack([*norms])) if norms else torch.zeros(())
            nn.utils.clip_grads_with_norm_(parameters, self.clip, outcome.norm)
            norms = [outcome.norm] * bool(norms)
        if not self.checks:
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
        elif can_skip_on_device(optimizer):
            outcome.spoilt = ~torch.stack([*norms, *losses]).isfinite().all()
            step_unless(optimizer, outcome.spoilt)
        else:
            numbers = [*norms, *losses] if self.on_cpu else [torch.stack([*norms, *losses]).sum()]
            outcome.spoilt = not math.isfinite(sum([number.item() for number in numbers]))
            if not outcome.spoilt:
                optimizer.step()
        if self.statistics and outcome.spoilt is not False:
            self.statistics.put_back(outcome.spoilt)

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict() if self.scaler else {}, **self.outcomes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.outcomes.load_state_dict(state)


def gradient_norms(parameters: list[nn.Parameter]) -> Sequence[Tensor]:
    gradients = [one for parameter in parameters if (one := parameter.grad) is not None]
    dense = [one.coalesce().values() if one.is_sparse else one for one in gradients]
    return torch._foreach_norm(dense) if dense else []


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
