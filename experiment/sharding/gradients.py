"""The gradients of sharded parameters. FSDP sums them over the processes during the backward pass."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from concern.shards import is_sharded, local_shard
from experiment.sharding.units import ShardedParameter


class GradientHooks:
    """Hooks that scale this rank's gradient of each gathered parameter, just before FSDP sums over the ranks.

    They also record which parameters this process has used.

    Args:
        weight: Returns the current factor for this rank's gradients, such as its fraction of the samples.
    """

    def __init__(self, weight: Callable[[], float]) -> None:
        """Store `weight`, a function that returns the factor by which this rank's gradients are scaled."""
        self.weight = weight
        self.hooked_shards: set[Tensor] = set()
        self.used_shards: set[Tensor] = set()  # This process has had a gradient for these parameters.

    def attach(self, parameters: Iterable[ShardedParameter]) -> None:
        """Put a hook on each of these gathered parameters that is trained and has no hook yet.

        This is called whenever an FSDP module's parameters are gathered, since a frozen parameter cannot be
        given a hook, and may be unfrozen later.
        """
        for parameter in parameters:
            if parameter.shard not in self.hooked_shards and parameter.gathered.requires_grad:
                self.hooked_shards.add(parameter.shard)
                parameter.gathered.register_hook(partial(self.on_gradient, parameter.shard))

    def on_gradient(self, shard: Tensor, gradient: Tensor) -> Tensor | None:
        """Scale a gathered parameter's gradient by `weight()`, and record the parameter, `shard`, as used.

        This is a tensor hook, so None leaves the gradient unchanged. A factor of 0 gives zeros, and does not
        count as a use.
        """
        weight = self.weight()
        if not weight:
            return torch.zeros_like(gradient)  # The gradient may be NaN, which a product would keep.
        self.used_shards.add(shard)
        return None if weight == 1 else gradient * weight

    def pop_unused(self, parameters: list[Any]) -> list[int]:
        """Return the indices of the parameters that this rank did not use and whose gradient shard is zero.

        FSDP reduces zeros instead of a missing gradient, so the caller needs these indices to find the
        parameters that no rank used. The record of use is cleared for all of `parameters`.
        """
        unused_indices = []
        for index, parameter in enumerate(parameters):
            if parameter in self.used_shards or parameter.grad is None:
                continue
            if not local_shard(parameter.grad).any():
                unused_indices.append(index)
        self.used_shards.difference_update(parameters)
        return unused_indices


def total_norm(gradients: list[Any], device: torch.device) -> Tensor:
    """Return the norm of all the gradients together, from their shards. Every process must call this.

    It takes one all-reduce. A shard that is replicated on several ranks is counted once.
    """
    shards_by_copy_count: dict[int, list[Tensor]] = {}
    for gradient in gradients:
        shard_count = gradient.device_mesh.size(-1) if is_sharded(gradient) else 1
        shards_by_copy_count.setdefault(dist.get_world_size() // shard_count, []).append(
            local_shard(gradient)
        )
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for copy_count, shards in shards_by_copy_count.items():
        squares += nn.utils.get_total_norm(shards).double() ** 2 / copy_count
    dist.all_reduce(squares)
    return squares.sqrt().float()
