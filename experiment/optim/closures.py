"""Detecting whether an optimizer's step needs a closure that computes the loss again."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.optim import Optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's `step` must be given a closure, as that of LBFGS must."""
    return step_needs_argument(type(optimizer).step)


@cache
def step_needs_argument(step: Callable[..., Any]) -> bool:
    """Return whether an optimizer class's `step` needs an argument besides `self`."""
    return not can_be_called(step, "self")


def can_be_called(function: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether the function's signature accepts these arguments. The function is not called."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
