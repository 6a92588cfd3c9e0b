"""The faster forms of torch's usual optimizers, and skipping a step that is not finite."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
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
        if all(one.is_cpu for one in parameters):
            # In half precision it rounds otherwise. Left unset, torch would decide again at each step.
            group["foreach"] = len(parameters) > FEW and all(one.itemsize >= 4 for one in parameters)
        elif all(one.is_cuda and one.is_floating_point() for one in parameters):
            can_fuse = not has_sparse and not group.get("dampening")
            group["fused"] = True if can_fuse else None
    if type(optimizer) is SGD and any(group["fused"] for group in optimizer.param_groups):
        optimizer.register_step_pre_hook(start_momentum)


def start_momentum(optimizer: Optimizer, *arguments: Any) -> None:
    """Fused SGD fails on a parameter that is first used later than the rest, and on a skipped first step.

    Without dampening, a momentum of zeros is the same as none.
    """
    for group in optimizer.param_groups:
        if not (group["fused"] and group.get("momentum")) or group["dampening"]:
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def step_if_finite(optimizer: Any, values: list[Tensor], *closure: Any) -> Tensor | bool:
    """Take the optimizer's step unless one of the values is not finite. Returns whether it was skipped.

    Fused kernels decide on the device, and the answer is then a tensor. For any other optimizer the host
    has to read the values.
    """
    members = getattr(optimizer, "joined", (optimizer,))
    if not all(map(can_skip_on_device, members)):
        is_finite = math.isfinite(sum(map(float, values)))
        if is_finite:
            optimizer.step(*closure)
        return not is_finite
    skipped = ~torch.stack(values).isfinite().all()
    for member in members:
        start_momentum(member)
        member.found_inf = skipped.float()  # the flag through which torch's GradScaler skips a fused step
        try:
            member.step()
        finally:
            del member.found_inf
    return skipped


@contextmanager
def option_replaced(groups: list[dict[str, Any]], key: str, values: list[Any]) -> Iterator[None]:
    """Inside, each of an optimizer's groups has one of these values for the option."""
    originals = [group[key] for group in groups]
    for group, value in zip(groups, values, strict=True):
        group[key] = value
    try:
        yield
    finally:
        for group, original in zip(groups, originals, strict=True):
            group[key] = original


def float32_rates(optimizer: Optimizer) -> AbstractContextManager[None]:
    """A CUDA graph holds a fused optimizer's rates as float32. Rounded alike, an eager step has its bits."""
    groups = [one for one in optimizer.param_groups if one.get("fused") and isinstance(one.get("lr"), float)]
    return option_replaced(groups, "lr", [float(np.float32(group["lr"])) for group in groups])


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its step computes the loss again, as that of LBFGS does."""
    return requires_closure(type(optimizer).step)


@cache
def requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def can_skip_on_device(optimizer: Optimizer) -> bool:
    if type(optimizer) not in USUAL:
        return False
    return all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)
