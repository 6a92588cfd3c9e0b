"""Applying `fully_shard`. A unit is a module whose parameters FSDP gathers together: a block, or the root."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from concern.errors import InputError
from concern.shards import is_sharded, local
from experiment.distributed.group import Group
from experiment.model.parameters import class_name, sparse_parameters
from experiment.sharding.blocks import choose_blocks, size_of
from experiment.sharding.gloo import use_lean_messages
from experiment.sharding.mesh import make_mesh
from experiment.sharding.settings import Sharding

log = logging.getLogger("labrig")

LARGE_MODEL = 10_000_000  # parameters


class Root(nn.Module):
    """Has the parameters that are in no block. Any function, such as a GAN's loss, can be its forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Slot(NamedTuple):
    """Where a module keeps a parameter. FSDP puts the gathered one there while the unit runs."""

    owner: nn.Module
    name: str
    shard: Any

    @property
    def gathered(self) -> nn.Parameter:
        return getattr(self.owner, self.name)


def shard_model(
    model: nn.Module, settings: Sharding, group: Group, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """Shard what the user's own code has not, in place. Returns the root.

    Args:
        dtype: What the weights are gathered in, if not their own.
    """
    require_shardable(model, group)
    ready = next(filter(is_sharded, model.parameters()), None)
    mesh = make_mesh(settings, group, device) if ready is None else ready.device_mesh  # type: ignore[attr-defined]
    blocks = choose_blocks(model, settings.modules) if ready is None else []
    if ready is not None and settings != Sharding():
        log.warning("the model calls `fully_shard` itself, so its own blocks and mesh are used")
    if ready is None and settings.modules is None:
        warn_of_large_root(model, blocks)
    root = Root(model)
    scalars = {one for one in model.parameters() if not one.ndim}  # FSDP cannot cut them
    policy = MixedPrecisionPolicy(dtype, torch.float32 if dtype else None)
    for unit in (*blocks, root):
        for parameter in unit.parameters():
            if not (is_sharded(parameter) or parameter.is_contiguous()):
                parameter.data = parameter.data.contiguous()
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    for unit in units_in(root):
        # Each process has weighted its loss by its share of the samples, so the gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)  # another process may have used them
        if unit is not root and len(units_in(unit)) > 1:
            unit.set_reshard_after_forward(True, recurse=False)  # or it could not be lent while it runs
    if device.type == "cpu":
        use_lean_messages(units_in(root))
    if mesh.ndim > 1:  # a constructor need not draw the same weights in each process
        for parameter in filter(is_sharded, model.parameters()):
            dist.broadcast(local(parameter), group=mesh.get_group(0), group_src=0)
    copies = f", in {mesh.size(0)} copies" if mesh.ndim > 1 else ""
    kinds = Counter(map(class_name, units_in(model)))
    parts = ", ".join(f"{count} × {kind}" for kind, count in kinds.items()) or "none"
    log.info(f"the model is sharded {mesh.size(-1)} ways{copies}; its blocks: {parts}")
    return root


def require_shardable(model: nn.Module, group: Group) -> None:
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    for parameter in sparse_parameters(model):
        raise InputError(
            f"`{names[parameter]}` has a sparse gradient, which cannot be sharded; set sparse=False"
        )
    in_units = {one for unit in units_in(model) for one in unit.parameters()}
    for parameter in filter(is_sharded, names):
        mesh, placements = parameter.device_mesh, parameter.placements
        is_plain_fsdp = parameter in in_units and sum(not one.is_replicate() for one in placements) == 1
        if not is_plain_fsdp or mesh.size() != group.size:
            raise InputError(
                f"`{names[parameter]}` is distributed otherwise than by `fully_shard` over all processes. "
                "labrig gives each process other samples, so it has no tensor or pipeline parallelism"
            )


def warn_of_large_root(model: nn.Module, blocks: list[nn.Module]) -> None:
    total = size_of(model)
    if total > LARGE_MODEL and (rest := total - sum(map(size_of, blocks))) > total / 2:
        log.warning(
            f"{rest:,} of the {total:,} parameters are in no repeated block, so each process gathers "
            "them all at once; name smaller parts under `sharding.modules`"
        )


def units_in(module: nn.Module) -> list[Any]:
    return [one for one in module.modules() if isinstance(one, FSDPModule)]


def slots_of(module: nn.Module) -> Iterator[Slot]:
    """Those of a unit, without those of the units inside it."""
    for name, parameter in module.named_parameters(recurse=False):
        if is_sharded(parameter):
            yield Slot(module, name, parameter)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from slots_of(child)
