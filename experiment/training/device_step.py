"""The part of an optimizer update that runs on the device: tensors in and tensors out.

Nothing here reads a tensor's value, seeds a generator or logs. So the host need not wait for the device, and
every update runs the same operations. The exceptions are for an optimizer that is not fused, in
`step_if_finite`, and for one with a closure. The host's side of an update is in updater.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.errors import InputError
from concern.meters import PhaseTimer
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast, read_loss
from experiment.optim.kernels import needs_closure, step_if_finite
from experiment.training.settings import TrainSettings


class StepOutput(NamedTuple):
    values: list[dict[str, Any]]  # for each batch: `loss`, its terms and the model's metrics
    skipped: Tensor | bool  # because something was not finite
    grad_norm: Tensor | None  # if the gradient is clipped
    loss_scale: Tensor | float  # 1 unless the precision is fp16


class Gradients(NamedTuple):
    """What is known once the parameters have their gradients."""

    values: list[dict[str, Any]]
    loss_checks: list[Tensor]  # finite only if every process's loss is
    norm: Tensor | None
    loss_scale: Tensor | float


class DeviceStep:
    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        precision: str,
        device: torch.device,
        parallelism: Parallelism,
        timer: PhaseTimer,
    ) -> None:
        self.clip_norm = settings.clip_norm
        self.skips_non_finite = settings.non_finite_limit is not None
        self.autocast = autocast(device, precision)
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self.statistics = NormStatistics(model)
        self.parallelism = parallelism
        self.timer = timer
        self.after_backward: Callable[[], None] = lambda: None  # the hooks', once the run has them

    def __call__(
        self,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> StepOutput:
        """Update the optimizer's parameters by the gradient of the weighted sum of the batches' losses."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self.skips_non_finite:
            self.statistics.save()
        arguments = optimizer, parameters, compute_loss, batches, weights
        gradients = self.compute_gradients(*arguments)
        closure = []
        if needs_closure(optimizer):
            closure.append(self.closure(gradients, partial(self.compute_gradients, *arguments), weights))
        skipped = self.step_optimizer(optimizer, parameters, gradients, *closure)
        self.parallelism.end_update()
        if self.scaler:
            self.scaler.update()
        return StepOutput(gradients.values, skipped, gradients.norm, gradients.loss_scale)

    def compute_gradients(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> Gradients:
        for parameter in parameters:
            parameter.grad = None
        values, losses = [], []
        for batch, weight in zip(batches, weights, strict=True):
            with self.autocast:
                result = compute_loss(batch)
            loss, batch_values = read_loss(result)
            values.append(batch_values)
            losses.append(batch_values["loss"] if weight else torch.zeros_like(loss))
            self.timer.lap("forward")
            if not weight:
                backward_and_discard(loss, parameters)
            if len(values) == len(batches):
                self.parallelism.before_last_backward(optimizer)
            if weight:
                loss = loss if weight == 1 else loss * weight
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            self.timer.lap("backward")
        loss_checks = self.parallelism.reduce_gradients(optimizer, losses)
        if self.parallelism.group.size > 1:
            self.timer.lap("exchange")
        loss_scale: Tensor | float = 1.0
        if self.scaler:
            loss_scale = self.scaler.scale(torch.ones_like(loss_checks[0], dtype=torch.float32))
            self.scaler.unscale_(optimizer)
        self.after_backward()
        norm = self.parallelism.clip_gradients(parameters, self.clip_norm) if self.clip_norm else None
        return Gradients(values, loss_checks, norm, loss_scale)

    def closure(
        self, first: Gradients, compute_again: Callable[[], Gradients], weights: list[float]
    ) -> Callable[[], float]:
        """For an optimizer that asks for the loss and its gradient several times in a step."""
        if self.scaler:
            raise InputError(
                "`precision: fp16` cannot scale the loss of an optimizer with a closure; use bf16"
            )
        unused = [first]

        def total_loss() -> float:
            values = (unused.pop() if unused else compute_again()).values
            pairs = zip(values, weights, strict=True)
            own = sum(float(one["loss"]) * weight for one, weight in pairs if weight)
            return sum(self.parallelism.group.all_gather(own))

        return total_loss

    def step_optimizer(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: Gradients, *closure: Any
    ) -> Tensor | bool:
        """Returns whether the step was skipped."""
        if self.skips_non_finite:
            norm = gradients.norm
            checks = self.parallelism.gradient_checks(parameters) if norm is None else [norm]
            skipped = step_if_finite(optimizer, gradients.loss_checks + checks, *closure)
            self.statistics.restore_if(skipped)
            return skipped
        if self.scaler:
            self.scaler.step(optimizer)
        else:
            optimizer.step(*closure)
        return False


def backward_and_discard(loss: Tensor, parameters: list[Tensor]) -> None:
    """For a batch that counts for nothing. Its gradient may be NaN, but other processes wait for the pass."""
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    if loss.requires_grad:
        loss.backward()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient


class NormStatistics:
    """Norm layers' running statistics, which a forward pass with NaN spoils even if the update is skipped."""

    def __init__(self, model: nn.Module) -> None:
        groups: dict[tuple[Any, ...], list[Tensor]] = {}
        for module in model.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers():
                    groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.view(-1))
        self.groups = list(groups.values())  # each is copied in one operation
        self.saved: list[Tensor] = []

    def save(self) -> None:
        self.saved = [torch.cat(group) for group in self.groups]

    def restore_if(self, condition: Tensor | bool) -> None:
        if condition is False:
            return
        for saved, group in zip(self.saved, self.groups, strict=True):
            chosen = saved if condition is True else saved.where(condition, torch.cat(group))
            torch.split_with_sizes_copy(chosen, [len(buffer) for buffer in group], out=group)
