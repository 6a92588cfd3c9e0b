"""The `Parallelism` of a sharded model."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.optim import Optimizer

from concern.errors import InputError
from concern.shards import holds_shards, is_sharded
from concern.tensors import map_tensors
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Replicas
from experiment.model.forward import HALF_TYPES, autocast
from experiment.optim.groups import parameters_of
from experiment.optim.kernels import needs_closure
from experiment.sharding.calls import ShardedCalls
from experiment.sharding.gradients import total_norm
from experiment.sharding.order import require_same
from experiment.sharding.settings import Sharding
from experiment.sharding.units import shard_model

T = TypeVar("T")


class Shards(Replicas):
    """Each process has a part of each parameter. Buffers and scalar parameters are copied to all."""

    is_sharded = True

    def __init__(
        self, group: Group, sync_batch_norm: bool, settings: Sharding, device: torch.device, precision: str
    ) -> None:
        super().__init__(group, sync_batch_norm)
        self.settings, self.device = settings, device
        self.precision = precision if settings.mixed_precision else "fp32"  # of the gathered weights
        self.can_overlap = False  # FSDP sends messages during the backward pass
        self.local_weight: Callable[[], float] = lambda: 1 / group.size
        self.step_weight: float | None = None  # set while labrig's own step has weighted the loss

    def shard_model(self, model: nn.Module) -> None:
        self.root = shard_model(model, self.settings, self.group, self.device, HALF_TYPES.get(self.precision))

    def prepare_model(self, model: nn.Module) -> None:
        super().prepare_model(model)
        in_half = autocast(self.device, self.precision) if self.precision in HALF_TYPES else nullcontext()
        self.calls = ShardedCalls(self.root, self.group, in_half)
        self.calls.gradients.weight = self.gradient_weight
        try:
            self.run_alone(lambda: None)  # FSDP takes the first module that is called for its root
        except AssertionError as error:
            raise InputError(
                f"the model cannot be sharded: {error}; give the trained parameters of a block one dtype"
            ) from None

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        if needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor):
            raise InputError(
                f"torch's {type(optimizer).__name__} cannot step on sharded parameters; choose another "
                "optimizer, or leave `sharding` out"
            )

        def before_step(optimizer: Optimizer, *arguments: Any) -> None:
            if not self.is_summed(optimizer):  # a `train_step` that steps the optimizer itself
                self.check_and_drop_unused(optimizer)
            self.root.reset_iter_state()  # a weight that is still gathered would miss the update

        super().prepare_optimizer(optimizer, local_weight)
        optimizer.register_step_pre_hook(before_step)
        self.local_weight = local_weight

    def gradient_weight(self) -> float:
        return self.local_weight() if self.step_weight is None else self.step_weight

    def call_model(self, work: Callable[..., T], *arguments: Any) -> T:
        self.step_weight = 1.0
        return self.calls.in_root(partial(work, *arguments))

    def backward_and_discard(self, loss: Tensor, parameters: list[Tensor]) -> None:
        if not loss.requires_grad:
            raise InputError(
                "the loss of a batch with nothing to learn from does not depend on the model, but the other "
                "processes need its backward pass; return something like `output.sum() * 0`"
            )
        self.step_weight = 0.0  # the shards still get the other processes' gradients
        super().backward_and_discard(loss, [one for one in parameters if not is_sharded(one)])

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        self.check_and_drop_unused(optimizer)
        super().reduce_gradients(optimizer, losses)
        check = torch.stack(losses).sum().float() * 0
        dist.all_reduce(check)
        return [check]

    def check_and_drop_unused(self, optimizer: Optimizer) -> None:
        """A parameter that no process used keeps no gradient, so the optimizer leaves it alone."""
        parameters = list(filter(is_sharded, parameters_of(optimizer)))
        unused = self.calls.gradients.take_unused(parameters)
        digests, counts = zip(
            *self.group.all_gather_numbers([self.calls.order.digest, len(unused)]), strict=True
        )
        require_same(list(digests))
        if all(counts):
            for index in set.intersection(*map(set, self.group.all_gather(unused))):
                parameters[index].grad = None

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        return total_norm([one.grad for one in parameters if one.grad is not None], self.device)

    def gradient_checks(self, parameters: list[Tensor]) -> list[Tensor]:
        return [self.gradient_norm(parameters)]

    def end_update(self) -> None:
        super().end_update()
        self.step_weight = None
        self.calls.gradients.used.clear()

    def run_alone(self, work: Callable[[], T]) -> T:
        return self.calls.run_alone(work)

    def gather_state(self, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Every process writes its shards. A component that keeps some has one state for all processes."""
        sharded = {name: state for name, state in own["components"].items() if holds_shards(state)}
        plain = {name: state for name, state in own["components"].items() if name not in sharded}
        gathered = super().gather_state(shared, own | {"components": plain})
        return map_tensors((gathered or shared) | {"sharded_components": sharded}, summed)

    def close(self) -> None:
        self.calls.order.stop_checking()  # the model outlives the group's channel


def summed(tensor: Any) -> Tensor:
    """Of a statistic such as a norm, each process may hold only its term. A save would keep just one."""
    if not (is_sharded(tensor) and any(one.is_partial() for one in tensor.placements)):
        return tensor
    return tensor.redistribute(
        placements=[Replicate() if one.is_partial() else one for one in tensor.placements]
    )
