"""The part of an optimizer update that runs on the device: tensors in and tensors out.

Nothing here reads a tensor's value, seeds a generator or logs. So there is no GPU sync, and every update runs
the same operations. There are two exceptions, both of which read values: `step_if_finite` with an optimizer
that is not fused, and an optimizer that needs a closure. The host's side of an update is in updater.py.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.errors import InputError
from concern.meters import PhaseTimer
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast, read_loss
from experiment.optim.closures import needs_closure
from experiment.optim.groups import parameters_of
from experiment.optim.joint import members_of
from experiment.optim.kernels import can_skip_on_device, float32_rates, step_if_finite
from experiment.optim.master_weights import GradientSums, is_half, widen_gradients
from experiment.training.buffer_backup import BufferBackup, SavedBuffers
from experiment.training.settings import TrainSettings
from structure.attention_masks import has_pretrained_model, masks_without_waits


class StepOutput(NamedTuple):
    """The results of one optimizer update, as tensors that are still on the device."""

    values: list[dict[str, Any]]  # for each batch: `loss`, its terms and the model's metrics
    skipped: Tensor | bool  # whether the update was skipped, because a loss or a gradient was not finite
    grad_norm: Tensor | None  # None unless the gradient is clipped
    loss_scale: Tensor | float  # 1 unless the precision or the trained weights are fp16


class Passes(NamedTuple):
    """The results of a step's forward and backward passes. The gradients themselves are in `.grad`."""

    values: list[dict[str, Any]]  # for each batch, the values to log
    losses: list[Tensor]  # for each batch; 0 for a batch whose weight is 0
    buffers: SavedBuffers | None  # from before the passes; None if there is nothing to restore


class Gradients(NamedTuple):
    """The results of a step once its gradients are summed over the processes, unscaled and clipped."""

    values: list[dict[str, Any]]
    loss_checks: list[Tensor]  # finite only if every process's loss is
    norm: Tensor | None
    loss_scale: Tensor | float


class Step(Protocol):
    """A DeviceStep, or a wrapper that runs one in another way, such as by replaying a CUDA graph."""

    scaler: torch.amp.GradScaler | None

    def __call__(
        self,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> StepOutput:
        """Take one optimizer update on the sum of `weight * compute_loss(batch)` over the batches."""


class DeviceStep:
    """Takes one optimizer update: forward, backward, gradient all-reduce, clipping and `optimizer.step`.

    Args:
        after_backward: A function to call when the gradients are complete, before they are clipped.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        precision: str,
        device: torch.device,
        parallelism: Parallelism,
        timer: PhaseTimer,
        after_backward: Callable[[], None] | None = None,
    ) -> None:
        """Set up autocast, gradient scaling and clipping for the optimizer updates of `model`.

        `after_backward` is called when the gradients are complete, before they are clipped.
        """
        self.clip_norm = settings.clip_norm
        self.skips_non_finite = settings.non_finite_limit is not None
        self.autocast = autocast(device, precision)
        self.scaler = make_scaler(model, settings, precision, device)
        self.backup = BufferBackup(model)
        self.has_half_weights = any(map(is_half, model.parameters()))
        self.rates = rounding_of_rates(device)
        self.making_masks = masks_without_waits if has_pretrained_model(model) else nullcontext
        self.parallelism = parallelism
        self.timer = timer
        self.after_backward = after_backward

    def __call__(
        self,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: list[float],
    ) -> StepOutput:
        """Update the optimizer's parameters by the gradient of the weighted sum of the batches' losses."""
        parameters = parameters_of(optimizer)
        arguments = optimizer, parameters, compute_loss, batches, weights
        passes = self.run_passes(*arguments)
        if not needs_closure(optimizer):
            return self.update(optimizer, parameters, passes)

        def compute_again() -> Gradients:
            """Rerun the passes and return the new results, for an optimizer such as LBFGS."""
            return self.finish_gradients(optimizer, parameters, self.run_passes(*arguments))

        return self.update(optimizer, parameters, passes, partial(self.closure, compute_again, weights))

    def run_passes(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        compute_loss: Callable[[Any], Any],
        batches: list[Any],
        weights: Sequence[float | Tensor],
        sends_gradients: bool = True,
    ) -> Passes:
        """Run the forward and backward pass of each batch, and so accumulate this process's gradients.

        Args:
            weights: The factor for each batch's loss. A weight may be a tensor, but a weight of 0 must be a
                Python number. A batch with the weight 0 adds nothing to the gradients.
            sends_gradients: Whether to overlap the gradient all-reduce with the last backward pass. A CUDA
                graph cannot do that, so its gradients are reduced after the passes.
        """
        buffers = self.backup.save() if self.skips_non_finite else None
        for parameter in parameters:
            parameter.grad = None
        values: list[dict[str, Any]] = []
        losses = []
        sums = GradientSums(parameters) if self.has_half_weights and len(batches) > 2 else None
        with self.making_masks():  # Activation checkpointing may make masks in the backward pass too.
            for batch, weight in zip(batches, weights, strict=True):
                if sums:
                    sums.take()
                    if len(values) + 1 == len(batches):
                        sums.give_back()
                loss, batch_values = self.parallelism.call_model(self.forward, compute_loss, batch)
                has_weight = torch.is_tensor(weight) or weight != 0
                values.append(batch_values)
                losses.append(batch_values["loss"] if has_weight else torch.zeros_like(loss))
                self.timer.lap("forward")
                if not has_weight:
                    self.parallelism.backward_and_discard(loss, parameters)
                if sends_gradients and len(values) == len(batches):
                    self.parallelism.before_last_backward(optimizer)
                if has_weight:
                    if torch.is_tensor(weight) or weight != 1:
                        loss = loss * weight
                    (self.scaler.scale(loss) if self.scaler else loss).backward()
                self.timer.lap("backward")
        return Passes(values, losses, buffers)

    def forward(self, compute_loss: Callable[[Any], Any], batch: Any) -> tuple[Tensor, dict[str, Any]]:
        """Return a batch's loss, computed under autocast, and the values to log for it."""
        with self.autocast:
            result = compute_loss(batch)
        return read_loss(result)

    def update(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        passes: Passes,
        make_closure: Callable[[Gradients], Callable[[], float]] | None = None,
    ) -> StepOutput:
        """Finish the gradients that `run_passes` has accumulated, and step the optimizer.

        If the step is skipped because something is not finite, the model gets back the buffers that it had
        before the passes. `make_closure` is given only for an optimizer such as LBFGS, and returns the
        closure for its `step`.
        """
        gradients = self.finish_gradients(optimizer, parameters, passes)
        closure = [make_closure(gradients)] if make_closure else []
        with self.rates(optimizer):
            skipped = self.step_optimizer(optimizer, parameters, gradients, *closure)
        self.backup.restore_if(skipped, passes.buffers)
        self.parallelism.end_update()
        if self.scaler:
            self.scaler.update()
        return StepOutput(gradients.values, skipped, gradients.norm, gradients.loss_scale)

    def finish_gradients(self, optimizer: Optimizer, parameters: list[Tensor], passes: Passes) -> Gradients:
        """Sum the gradients over the processes, unscale them, call the hooks, and clip them."""
        loss_checks = self.parallelism.reduce_gradients(optimizer, passes.losses)
        if self.parallelism.group.size > 1:
            self.timer.lap("exchange")
        loss_scale: Tensor | float = 1.0
        if self.scaler:
            loss_scale = self.scaler.scale(torch.ones_like(loss_checks[0], dtype=torch.float32))
            widen_gradients(parameters)
            self.scaler.unscale_(optimizer)
        if self.after_backward:
            self.after_backward()
        norm = self.parallelism.clip_gradients(parameters, self.clip_norm) if self.clip_norm else None
        return Gradients(passes.values, loss_checks, norm, loss_scale)

    def closure(
        self, compute_again: Callable[[], Gradients], weights: list[float], first: Gradients
    ) -> Callable[[], float]:
        """Return the closure for an optimizer that, like LBFGS, asks for the loss several times in a step.

        The closure's first call reuses `first`, the result of the passes that have already run. Each later
        call runs them again through `compute_again`.
        """
        if self.scaler:
            raise InputError(
                "`precision: fp16` cannot scale the loss of an optimizer with a closure, and neither can "
                "weights in float16; use bf16"
            )
        unused = [first]

        def total_loss() -> float:
            """Return the weighted loss of all ranks. Every call but the first recomputes the gradients."""
            values = (unused.pop() if unused else compute_again()).values
            pairs = zip(values, weights, strict=True)
            local_loss = sum(float(batch_values["loss"]) * weight for batch_values, weight in pairs if weight)
            return sum(self.parallelism.group.all_gather(local_loss))

        return total_loss

    def step_optimizer(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: Gradients, *closure: Any
    ) -> Tensor | bool:
        """Step the optimizer unless a loss or a gradient is not finite. Return whether it was skipped."""
        if self.skips_non_finite:
            checks = gradients.loss_checks + self.gradient_checks(parameters, gradients)
            return step_if_finite(optimizer, checks, *closure)
        if not self.scaler:
            optimizer.step(*closure)
        elif all(map(can_skip_on_device, members_of(optimizer))):
            # The scaler's `step` would wait for the GPU, unless the optimizer's constructor was told `fused`.
            step_if_finite(optimizer, self.gradient_checks(parameters, gradients))
        else:
            self.scaler.step(optimizer)
        return False

    def gradient_checks(self, parameters: list[Tensor], gradients: Gradients) -> list[Tensor]:
        """Return a few scalars that are all finite only if the parameters' gradients are."""
        return self.parallelism.gradient_checks(parameters) if gradients.norm is None else [gradients.norm]


def rounding_of_rates(device: torch.device) -> Callable[[Optimizer], AbstractContextManager[Any]]:
    """Return the context for an optimizer's step. On a GPU, it rounds the rates as a CUDA graph would."""
    return float32_rates if device.type == "cuda" else nullcontext


def make_scaler(
    model: nn.Module, settings: TrainSettings, precision: str, device: torch.device
) -> torch.amp.GradScaler | None:
    """Return a GradScaler if gradients are computed in float16, whose range would lose the small ones."""
    if precision == "fp16":
        return torch.amp.GradScaler(device.type)
    for parameter in model.parameters():
        if parameter.dtype == torch.float16 and (parameter.requires_grad or settings.unfreeze):
            # torch's default scale would overflow, and so skip the first updates.
            return torch.amp.GradScaler(device.type, init_scale=2.0**10)
    return None
