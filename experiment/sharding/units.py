"""Applying `fully_shard`. Each FSDP module, a block or the root, gathers its parameters together."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from concern.errors import InputError
from concern.memory import return_large_blocks_at_once
from concern.shards import is_sharded, local_shard
from experiment.distributed.group import Group
from experiment.model.blocks import count_parameters, describe_blocks
from experiment.model.parameters import sparse_parameters
from experiment.sharding.blocks import choose_blocks
from experiment.sharding.mesh import make_mesh
from experiment.sharding.settings import Sharding

log = logging.getLogger("labrig")

LARGE_MODEL_PARAMETERS = 10_000_000  # A larger model gets a warning if most parameters are in no block.


class Root(nn.Module):
    """The outermost FSDP module, which holds the model's parameters that are in no block.

    Any function that uses the model, such as a GAN's loss, can be run as its forward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedParameter(NamedTuple):
    """A sharded parameter, with the module that holds it and its name there.

    While the enclosing FSDP module runs, the gathered parameter is under that name instead of `shard`.
    """

    module: nn.Module
    name: str
    shard: Any

    @property
    def gathered(self) -> nn.Parameter:
        """The whole, all-gathered parameter. It exists only while the enclosing FSDP module runs."""
        return getattr(self.module, self.name)


def shard_model(
    model: nn.Module, settings: Sharding, group: Group, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """Shard the parameters of `model` in place, and return the `Root` module around it.

    If the user's code has called `fully_shard` already, its blocks and mesh are kept, and only the root is
    added.

    Args:
        dtype: The dtype in which the weights are gathered, or None for the dtype that they have.
    """
    require_shardable(model, group)
    mesh, blocks = choose_mesh_and_blocks(model, settings, group, device)
    if device.type == "cpu":
        # Each all-gather of a block allocates a large buffer, and glibc reuses little of that memory once it
        # is freed.
        return_large_blocks_at_once()
    root = Root(model)
    scalars = {parameter for parameter in model.parameters() if not parameter.ndim}  # FSDP cannot shard them.
    policy = MixedPrecisionPolicy(dtype, torch.float32 if dtype else None)
    for fsdp_module in (*blocks, root):
        for parameter in fsdp_module.parameters():
            if not (is_sharded(parameter) or parameter.is_contiguous()):
                parameter.data = parameter.data.contiguous()
        fully_shard(fsdp_module, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    configure_fsdp_modules(root)
    # The copies must agree, but a constructor need not draw the same weights in each process.
    if mesh.ndim > 1:
        for parameter in filter(is_sharded, model.parameters()):
            dist.broadcast(local_shard(parameter), group=mesh.get_group(0), group_src=0)
    log.info(describe_sharding(model, mesh))
    return root


def choose_mesh_and_blocks(
    model: nn.Module, settings: Sharding, group: Group, device: torch.device
) -> tuple[DeviceMesh, list[nn.Module]]:
    """Return the mesh of processes, and the blocks that are still to be sharded.

    A model that has called `fully_shard` itself keeps its mesh, and gets no further blocks.
    """
    sharded_parameters: list[Any] = [parameter for parameter in model.parameters() if is_sharded(parameter)]
    if sharded_parameters:
        if settings != Sharding():
            log.warning("the model calls `fully_shard` itself, so its own blocks and mesh are used")
        return sharded_parameters[0].device_mesh, []
    mesh = make_mesh(settings, group, device)
    blocks = choose_blocks(model, settings.modules)
    if settings.modules is None:
        warn_of_large_root(model, blocks)
    return mesh, blocks


def configure_fsdp_modules(root: nn.Module) -> None:
    """Set how each FSDP module reduces its gradients, and when it frees its gathered weights."""
    for fsdp_module in fsdp_modules_in(root):
        # Each process has weighted its loss by its fraction of the samples, so sum instead of averaging.
        fsdp_module.set_gradient_divide_factor(1.0)
        fsdp_module.set_force_sum_reduction_for_comms(True)
        # Another process may have used a parameter that this process did not.
        fsdp_module.set_reduce_scatter_unused_params(True, recurse=False)
        if fsdp_module is not root and len(fsdp_modules_in(fsdp_module)) > 1:
            # Otherwise a block with inner blocks could not be gathered for another process while it runs
            # here.
            fsdp_module.set_reshard_after_forward(True, recurse=False)


def describe_sharding(model: nn.Module, mesh: DeviceMesh) -> str:
    """Return the log's line that says how many ways the model is sharded, and what its blocks are."""
    copies = f", in {mesh.size(0)} copies" if mesh.ndim > 1 else ""
    blocks = describe_blocks(fsdp_modules_in(model)) or "none"
    return f"the model is sharded {mesh.size(-1)} ways{copies}; its blocks: {blocks}"


def require_shardable(model: nn.Module, group: Group) -> None:
    """Raise InputError if a parameter has a sparse gradient, or is distributed other than by FSDP."""
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    for parameter in sparse_parameters(model):
        raise InputError(
            f"`{names[parameter]}` has a sparse gradient, which cannot be sharded; set sparse=False"
        )
    fsdp_parameters = {parameter for module in fsdp_modules_in(model) for parameter in module.parameters()}
    for parameter in filter(is_sharded, names):
        sharded_dimension_count = sum(not placement.is_replicate() for placement in parameter.placements)
        is_plain_fsdp = parameter in fsdp_parameters and sharded_dimension_count == 1
        if not is_plain_fsdp or parameter.device_mesh.size() != group.size:
            raise InputError(
                f"`{names[parameter]}` is distributed otherwise than by `fully_shard` over all processes. "
                "labrig gives each process other samples, so it has no tensor or pipeline parallelism"
            )


def warn_of_large_root(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Warn if most of a large model's parameters are outside `blocks`, as FSDP gathers those all at once."""
    total_count = count_parameters(model)
    root_count = total_count - sum(map(count_parameters, blocks))
    if total_count > LARGE_MODEL_PARAMETERS and root_count > total_count / 2:
        log.warning(
            f"{root_count:,} of the {total_count:,} parameters are in no repeated block, so each process "
            "gathers them all at once; name smaller parts under `sharding.modules`"
        )


def fsdp_modules_in(module: nn.Module) -> list[Any]:
    """Return the modules within `module`, itself included, to which `fully_shard` has been applied."""
    return [submodule for submodule in module.modules() if isinstance(submodule, FSDPModule)]


def sharded_parameters_of(module: nn.Module) -> Iterator[ShardedParameter]:
    """Yield the sharded parameters of `module` and its submodules, except those of inner FSDP modules."""
    for name, parameter in module.named_parameters(recurse=False):
        if is_sharded(parameter):
            yield ShardedParameter(module, name, parameter)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from sharded_parameters_of(child)
