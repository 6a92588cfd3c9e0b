"""Counting the hooks that are registered with torch, so that a CUDA graph never leaves a new one out."""

import itertools
from collections import OrderedDict

import torch
from torch.utils.hooks import RemovableHandle

from concern.errors import InputError

uncounted_handles = itertools.count()


def count_registered_hooks() -> int:
    """Return how many hooks the program has registered with torch so far, on any tensor or module.

    torch numbers all hook handles consecutively. So the count is the id of a new handle, minus the number of
    handles that this function has created or that were given to `uncounted`.
    """
    return RemovableHandle(OrderedDict()).id - next(uncounted_handles)


def uncounted(handle: RemovableHandle) -> RemovableHandle:
    """Leave a new hook out of the count, and return its handle. It must be removed before the next step."""
    next(uncounted_handles)
    return handle


def require_countable_hooks() -> None:
    """Raise InputError if `count_registered_hooks` does not work with the installed version of torch.

    The count relies on how torch numbers its handles, so it is tested by registering a hook.
    """
    try:
        count = count_registered_hooks()
        torch.empty(0, requires_grad=True).register_hook(lambda gradient: None)
        is_counted = count_registered_hooks() > count
    except (AttributeError, TypeError):
        is_counted = False
    if not is_counted:
        raise InputError(
            f"`cuda_graph`: with torch {torch.__version__}, labrig cannot tell when a hook is registered, so "
            "a graph might leave one out; set `train.cuda_graph: false`, or use another version of torch"
        )
