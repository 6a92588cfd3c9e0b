"""The faster forms of torch's usual optimizers."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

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
        if all(one.is_cpu for one in parameters):
            group["foreach"] = len(parameters) > FEW  # left unset, torch would decide again at each step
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


def take_step(optimizer: Any) -> None:
    """`optimizer.step()`, less torch's wrappers for hooks, profilers and the compiler if none is there.

    For a small model those cost as much as the update.
    """
    is_usual = type(optimizer) in USUAL and "step" not in vars(optimizer)
    if is_usual and is_unwatched(optimizer) and (step := unwrapped(type(optimizer).step)):
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            step(optimizer)
    else:
        optimizer.step()


@cache
def unwrapped(step: Any) -> Callable[[Optimizer], Any] | None:
    """None if anyone but torch has wrapped it."""
    while "/torch/optim/" in Path(step.__code__.co_filename).as_posix():
        if not hasattr(step, "__wrapped__"):
            return step
        step = step.__wrapped__
    return None


def is_unwatched(optimizer: Optimizer) -> bool:
    return not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )


def can_skip_on_device(optimizer: Optimizer) -> bool:
    if type(optimizer) not in USUAL or not optimizer.param_groups[0]["fused"]:
        return False
    return all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)


def step_unless(optimizer: Any, spoilt: Tensor) -> None:
    """Fused kernels look at the flag themselves, as they do for torch's GradScaler."""
    start_momentum(optimizer)
    optimizer.found_inf = spoilt.float()
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf
