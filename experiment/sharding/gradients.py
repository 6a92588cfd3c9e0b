"""The gradients of sharded parameters. FSDP sums them over the processes during the backward pass."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from concern.shards import is_sharded, local
from experiment.sharding.units import Slot


class GradientHooks:
    """See this process's gradient of each gathered parameter, just before it is summed."""

    def __init__(self) -> None:
        self.weight: Callable[[], float] = lambda: 1.0  # of this process's gradient in the sum
        self.hooked: set[Tensor] = set()
        self.used: set[Tensor] = set()  # the shards that this process has a gradient for

    def attach(self, slots: Iterable[Slot]) -> None:
        """Called whenever a unit is gathered, since a frozen parameter takes no hook."""
        for slot in slots:
            if slot.shard not in self.hooked and slot.gathered.requires_grad:
                self.hooked.add(slot.shard)
                slot.gathered.register_hook(partial(self.on_gradient, slot.shard))

    def on_gradient(self, shard: Tensor, gradient: Tensor) -> Tensor | None:
        if not (weight := self.weight()):
            return torch.zeros_like(gradient)  # it may be NaN
        self.used.add(shard)
        return None if weight == 1 else gradient * weight

    def take_unused(self, parameters: list[Any]) -> list[int]:
        """The indices of those whose gradient may be only the zeros that FSDP sends in place of none."""
        unused = [
            index
            for index, one in enumerate(parameters)
            if one not in self.used and one.grad is not None and not local(one.grad).any()
        ]
        self.used.difference_update(parameters)
        return unused


def total_norm(gradients: list[Any], device: torch.device) -> Tensor:
    """Of the whole gradients, with one message."""
    by_copies: dict[int, list[Tensor]] = {}
    for gradient in gradients:
        shards = gradient.device_mesh.size(-1) if is_sharded(gradient) else 1
        by_copies.setdefault(dist.get_world_size() // shards, []).append(local(gradient))
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for copies, parts in by_copies.items():
        squares += nn.utils.get_total_norm(parts).double() ** 2 / copies
    dist.all_reduce(squares)
    return squares.sqrt().float()
