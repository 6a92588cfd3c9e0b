"""The `Parallelism` of a sharded model."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.optim import Optimizer

from concern.errors import InputError
from concern.shards import has_shards, is_sharded
from concern.tensors import map_tensors
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Replicas
from experiment.model.forward import HALF_TYPES, autocast
from experiment.optim.closures import needs_closure
from experiment.optim.groups import parameters_of
from experiment.optim.kernels import lacks_fused_kernel
from experiment.sharding.calls import ShardedCalls
from experiment.sharding.gradients import GradientHooks, total_norm
from experiment.sharding.order import require_same_order
from experiment.sharding.settings import Sharding
from experiment.sharding.units import shard_model

T = TypeVar("T")


class ShardedParallelism(Replicas):
    """Training with FSDP, where each process holds a part of each parameter.

    Buffers and scalar parameters are not sharded, and are handled as in `Replicas`.
    """

    is_sharded = True

    def __init__(
        self, group: Group, sync_batch_norm: bool, settings: Sharding, device: torch.device, precision: str
    ) -> None:
        """Prepare for FSDP training. Weights are gathered in `precision` only with `mixed_precision` set."""
        super().__init__(group, sync_batch_norm)
        self.settings = settings
        self.device = device
        self.gather_precision = precision if settings.mixed_precision else "fp32"
        self.can_overlap = False  # FSDP runs its own collectives during the backward pass.
        self.local_weight: Callable[[], float] = lambda: 1 / group.size
        # During labrig's own update, whose loss is weighted already, this replaces `local_weight()`.
        self.step_weight: float | None = None
        self.gradient_hooks = GradientHooks(self.gradient_weight)

    def shard_model(self, model: nn.Module) -> None:
        """Shard the model's parameters in place, and keep the root module that FSDP needs around it."""
        self.root = shard_model(
            model, self.settings, self.group, self.device, HALF_TYPES.get(self.gather_precision)
        )

    def prepare_model(self, model: nn.Module) -> None:
        """Wrap the sharded model's methods, and make a first, empty pass in which FSDP sets itself up."""
        super().prepare_model(model)
        autocast_context = autocast(self.device, self.gather_precision)
        self.calls = ShardedCalls(self.root, self.group, autocast_context, self.gradient_hooks)
        try:
            self.run_alone(lambda: None)  # FSDP treats the first module that is called as its root.
        except AssertionError as error:
            raise InputError(
                f"the model cannot be sharded: {error}; give the trained parameters of a block one dtype"
            ) from None

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """Register a hook that makes FSDP free all gathered weights before `optimizer.step`.

        Raise InputError for an optimizer that cannot step on shards. `local_weight` returns this rank's
        fraction of the step's samples, by which the gradients of a user's own `train_step` are scaled.
        """
        if needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor):
            raise InputError(
                f"torch's {type(optimizer).__name__} cannot step on sharded parameters; choose another "
                "optimizer, or leave `sharding` out"
            )
        is_from_torch = type(optimizer).__module__.startswith("torch.")
        for group in optimizer.param_groups:
            if is_from_torch and group.get("fused") and lacks_fused_kernel(optimizer, group):
                raise InputError(
                    f"torch's fused {type(optimizer).__name__} cannot step on sharded parameters; leave "
                    "`fused` out of `optimizer_args`"
                )

        def before_step(optimizer: Optimizer, *arguments: Any) -> None:
            """Drop unused parameters' gradients if that is still to do, and free the gathered weights."""
            if not self.is_summed(optimizer):  # The user's `train_step` is stepping the optimizer itself.
                self.check_order_and_drop_unused(optimizer)
            self.root.reset_iter_state()  # A weight that is still gathered would miss the update.

        super().prepare_optimizer(optimizer, local_weight)
        optimizer.register_step_pre_hook(before_step)
        self.local_weight = local_weight

    def gradient_weight(self) -> float:
        """Return the factor for this process's gradients in the sum over all processes."""
        return self.local_weight() if self.step_weight is None else self.step_weight

    def call_model(self, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, run as one forward pass of FSDP's root.

        The caller scales the loss by this rank's part of the batch, so the gradient hooks must not scale it
        again.
        """
        self.step_weight = 1.0
        return self.calls.run_in_root(partial(work, *arguments))

    def backward_and_discard(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """Run the backward pass of `loss`, but contribute zeros instead of this rank's gradients.

        This is for a batch that must not count in the step. The other ranks still need its collectives.
        """
        if not loss.requires_grad:
            raise InputError(
                "the loss of a batch with nothing to learn from does not depend on the model, but the other "
                "processes need its backward pass; return something like `output.sum() * 0`"
            )
        self.step_weight = 0.0  # The shards still get the other processes' gradients.
        super().backward_and_discard(
            loss, [parameter for parameter in parameters if not is_sharded(parameter)]
        )

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        """Sum the unsharded parameters' gradients over the ranks. FSDP has already summed the rest.

        Return a list of one scalar, which is NaN if any rank's loss is not finite.
        """
        self.check_order_and_drop_unused(optimizer)
        super().reduce_gradients(optimizer, losses)
        loss_flag = torch.stack(losses).sum().float() * 0
        dist.all_reduce(loss_flag)
        return [loss_flag]

    def check_order_and_drop_unused(self, optimizer: Optimizer) -> None:
        """Check that all processes ran the same blocks, and remove the gradients that no process computed.

        FSDP gives an unused parameter a gradient of zeros. With None instead, the optimizer skips it.
        """
        parameters = list(filter(is_sharded, parameters_of(optimizer)))
        unused_indices = self.gradient_hooks.pop_unused(parameters)
        rows = self.group.all_gather_numbers([self.calls.order_check.digest, len(unused_indices)])
        require_same_order([digest for digest, _ in rows])
        if all(unused_count for _, unused_count in rows):
            for index in set.intersection(*map(set, self.group.all_gather(unused_indices))):
                parameters[index].grad = None

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        """Return the norm of the whole gradient, from the shards of all processes."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return total_norm(gradients, self.device)

    def gradient_checks(self, parameters: list[Tensor]) -> list[Tensor]:
        """Return a list with the gradient norm, which is finite only if all ranks' gradient shards are."""
        return [self.gradient_norm(parameters)]

    def end_update(self) -> None:
        """Reset the factor for this rank's gradients, and the record of which parameters the update used."""
        super().end_update()
        self.step_weight = None
        self.gradient_hooks.used_shards.clear()

    def run_alone(self, work: Callable[[], T]) -> T:
        """Return `work()`, run without gradients. The ranks may make different model calls in it.

        Every rank must call this, since each supplies its shards to the others until all have finished.
        """
        return self.calls.run_alone(work)

    def gather_state(self, shared: dict[str, Any], per_process: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint that this process writes. Every process writes one, with its shards.

        A component whose state holds DTensors has one state for all processes, under `sharded_components`.
        """
        self.calls.require_unchanged()
        components = per_process["components"]
        sharded_states = {name: state for name, state in components.items() if has_shards(state)}
        plain_states = {name: state for name, state in components.items() if name not in sharded_states}
        checkpoint = super().gather_state(shared, per_process | {"components": plain_states}) or shared
        return map_tensors(checkpoint | {"sharded_components": sharded_states}, reduce_partial)

    def close(self) -> None:
        """Stop comparing the order of blocks with the other processes."""
        self.calls.order_check.stop_checking()  # The model outlives the group's channel.


def reduce_partial(tensor: Any) -> Tensor:
    """Reduce a DTensor's `Partial` placements to `Replicate` before a save. Return other tensors unchanged.

    For a statistic such as a norm, each rank may hold only one term of the sum, and a save would keep just
    one of those terms.
    """
    if not (is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)):
        return tensor
    return tensor.redistribute(
        placements=[Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    )
