"""The faster forms of torch's usual optimizers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

USUAL = (SGD, Adam, AdamW)
FEW = 8  # tensors, for which a plain loop is as fast


def choose_kernels(optimizer: Optimizer, model: nn.Module) -> None:
    """Unless the file chose: `fused` on CUDA, and on the CPU `foreach`, which gives the plain loop's bits."""
    if type(optimizer) not in USUAL:
        return
    has_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    for group in optimizer.param_groups:
        parameters = group["params"]
        if group["foreach"] is not None or group["fused"] is not None or group["differentiable"]:
            continue
        if all(one.is_cpu for one in parameters) and len(parameters) > FEW:
            group["foreach"] = True
        elif all(one.is_cuda and one.is_floating_point() for one in parameters):
            group["fused"] = not (has_sparse or group.get("dampening")) or None
    if type(optimizer) is SGD and any(group["fused"] for group in optimizer.param_groups):
        optimizer.register_step_pre_hook(start_momentum)


def start_momentum(optimizer: Optimizer, *arguments: Any) -> None:
    """Fused SGD fails on a parameter that is first used later than the rest, and on a skipped first step.

    Without dampening, a momentum of zeros is the same as none.
    """
    for group in optimizer.param_groups:
        for one in (
            group["params"] if group["fused"] and group.get("momentum") and not group["dampening"] else ()
        ):
            if one.grad is not None and optimizer.state[one].get("momentum_buffer") is None:
                optimizer.state[one]["momentum_buffer"] = torch.zeros_like(one)


def can_skip_on_device(optimizer: Optimizer) -> bool:
    return type(optimizer) in USUAL and all(
        one["fused"] and not one.get("dampening") for one in optimizer.param_groups
    )


def step_unless(optimizer: Any, spoilt: Tensor) -> None:
    """Fused kernels look at the flag themselves, as they do for torch's GradScaler."""
    start_momentum(optimizer)
    optimizer.found_inf = spoilt.float()
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf
