"""The part of an optimizer update that runs on the device: tensors in and tensors out.

Nothing here reads a tensor's value, seeds a generator or logs. So the host need not wait for the device, and
every update runs the same operations. The one exception is in `step_if_finite`, for an optimizer that is not
fused. The host's side of an update is in updater.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.meters import PhaseTimer
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast, read_loss
from experiment.optim.kernels import step_if_finite
from experiment.training.settings import TrainSettings


class StepOutput(NamedTuple):
    values: list[dict[str, Any]]  # for each batch: `loss`, its terms and the model's metrics
    skipped: Tensor | bool  # because something was not finite
    grad_norm: Tensor | None  # if the gradient is clipped
    loss_scale: Tensor | float  # 1 unless the precision is fp16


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

    def __call__(
        self,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> StepOutput:
        """Update the optimizer's parameters by the gradient of the weighted sum of the batches' losses."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        if self.skips_non_finite:
            self.statistics.save()
        values = self.accumulate(optimizer, compute_loss, batches, weights)
        loss_checks = self.parallelism.reduce_gradients(optimizer, [one["loss"] for one in values])
        if self.parallelism.group.size > 1:
            self.timer.lap("exchange")
        loss_scale: Tensor | float = 1.0
        if self.scaler:
            loss_scale = self.scaler.scale(torch.ones_like(loss_checks[0], dtype=torch.float32))
            self.scaler.unscale_(optimizer)
        grad_norm = self.parallelism.clip_gradients(parameters, self.clip_norm) if self.clip_norm else None
        skipped = self.step_optimizer(optimizer, parameters, loss_checks, grad_norm)
        self.parallelism.end_update()
        if self.scaler:
            self.scaler.update()
        return StepOutput(values, skipped, grad_norm, loss_scale)

    def accumulate(
        self,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> list[dict[str, Any]]:
        values = []
        for batch, weight in zip(batches, weights, strict=True):
            with self.autocast:
                result = compute_loss(batch)
            loss, batch_values = read_loss(result)
            values.append(batch_values)
            self.timer.lap("forward")
            if weight != 1:
                loss = loss * weight
            if self.scaler:
                loss = self.scaler.scale(loss)
            if len(values) == len(batches):
                self.parallelism.before_last_backward(optimizer)
            loss.backward()
            self.timer.lap("backward")
        return values

    def step_optimizer(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        loss_checks: list[Tensor],
        grad_norm: Tensor | None,
    ) -> Tensor | bool:
        """Returns whether the step was skipped."""
        if self.skips_non_finite:
            checks = self.parallelism.gradient_checks(parameters) if grad_norm is None else [grad_norm]
            skipped = step_if_finite(optimizer, loss_checks + checks)
            self.statistics.restore_if(skipped)
            return skipped
        if self.scaler:
            self.scaler.step(optimizer)
        else:
            optimizer.step()
        return False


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
