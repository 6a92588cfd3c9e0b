"""Choosing fast kernels for SGD, Adam and AdamW, and skipping a step after NaN or infinity."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from concern.shards import is_sharded
from experiment.optim.joint import members_of

FUSABLE_OPTIMIZERS = (SGD, Adam, AdamW)
FEW_TENSORS = 8  # Up to this many, a plain loop over the parameters is as fast as `foreach`.


def choose_kernels(optimizer: Optimizer, model: nn.Module) -> None:
    """Turn on `fused` or `foreach` in each group of SGD, Adam or AdamW, unless the user has set either.

    CUDA parameters get `fused`. CPU parameters get `foreach`, where its results are bitwise identical to
    those of the plain loop.
    """
    if type(optimizer) not in FUSABLE_OPTIMIZERS:
        return
    # Fused kernels fail on sparse gradients, so they are not used if a layer may produce such gradients.
    may_be_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    for group in optimizer.param_groups:
        parameters = group["params"]
        if group["foreach"] is not None or group["fused"] is not None or group["differentiable"]:
            continue
        if all(parameter.is_cpu for parameter in parameters):
            group["foreach"] = len(parameters) > FEW_TENSORS  # Unset, torch would decide at each step.
        elif all(parameter.is_cuda and parameter.is_floating_point() for parameter in parameters):
            can_fuse = not (may_be_sparse or group.get("dampening") or lacks_fused_kernel(optimizer, group))
            group["fused"] = True if can_fuse else None
    if type(optimizer) is SGD and any(group["fused"] for group in optimizer.param_groups):
        optimizer.register_step_pre_hook(init_momentum_buffers)


def lacks_fused_kernel(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Return whether a group has sharded parameters, for which torch fuses only Adam and AdamW."""
    return not isinstance(optimizer, Adam | AdamW) and any(map(is_sharded, group["params"]))


def init_momentum_buffers(optimizer: Optimizer, *arguments: Any) -> None:
    """Create a zero momentum buffer for each parameter of a fused SGD that has a gradient but no buffer.

    Fused SGD otherwise fails on a parameter that is first used later than the rest, and on a skipped first
    step. Without dampening, a buffer of zeros gives the same update as no buffer.
    """
    for group in optimizer.param_groups:
        if not (group["fused"] and group.get("momentum")) or group["dampening"]:
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def step_if_finite(optimizer: Any, values: list[Tensor], *closure: Any) -> Tensor | bool:
    """Take the optimizer's step unless one of the values is not finite. Return whether it was skipped.

    `values` are scalars such as losses and gradient norms. Fused kernels test them on the device, which
    avoids a GPU sync, and the result is then a boolean tensor. For any other optimizer the host reads the
    values, and the result is a bool.
    """
    members = members_of(optimizer)
    if not all(map(can_skip_on_device, members)):
        is_finite = math.isfinite(sum(map(float, values)))
        if is_finite:
            optimizer.step(*closure)
        return not is_finite
    skipped = ~torch.stack(values).isfinite().all()
    for member in members:
        init_momentum_buffers(member)
        member.found_inf = skipped.float()  # torch's GradScaler skips a fused step through this flag too.
        try:
            member.step()
        finally:
            del member.found_inf
    return skipped


@contextmanager
def option_replaced(groups: list[dict[str, Any]], key: str, values: list[Any]) -> Iterator[None]:
    """Inside the block, set the option `key` of each parameter group to its value from `values`."""
    originals = [group[key] for group in groups]
    for group, value in zip(groups, values, strict=True):
        group[key] = value
    try:
        yield
    finally:
        for group, original in zip(groups, originals, strict=True):
            group[key] = original


def float32_rates(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Return a context in which the learning rates of the optimizer's fused groups are rounded to float32.

    A CUDA graph holds those rates as float32, so this rounding makes an eager step bitwise identical to a
    replayed one.
    """
    groups = [
        group for group in optimizer.param_groups if group.get("fused") and isinstance(group.get("lr"), float)
    ]
    return option_replaced(groups, "lr", [float(np.float32(group["lr"])) for group in groups])


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Return whether all of the optimizer's kernels are fused, and so can skip a step with no GPU sync."""
    if type(optimizer) not in FUSABLE_OPTIMIZERS:
        return False
    return all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)
