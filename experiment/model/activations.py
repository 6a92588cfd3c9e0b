"""Activation checkpointing: chosen modules run again in the backward pass, which saves memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from experiment.model.modes import keeps_statistics
from experiment.model.parameters import outermost_matches

Buffers = dict[tuple[nn.Module, str], Tensor]


@contextmanager
def recomputing(model: nn.Module, patterns: Sequence[str]) -> Iterator[None]:
    """Inside, the modules that the patterns name do so. Their parameters keep their names."""
    with ExitStack() as stack:
        for module in outermost_matches(model, patterns, "activation_checkpointing"):
            stack.callback(put_back, module, vars(module).get("forward"))
            module.forward = partial(checkpointed, module, module.forward)
        yield


def put_back(module: nn.Module, own_forward: Any) -> None:
    del module.forward
    if own_forward:
        module.forward = own_forward


def checkpointed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The second pass must see the statistics that the first saw, and must not update them once more.
    before = {
        (layer, name): buffer.clone()
        for layer in module.modules()
        if layer.training and keeps_statistics(layer)
        for name, buffer in layer.named_buffers(recurse=False)
    }
    options: dict[str, Any] = {"context_fn": lambda: (nullcontext(), Swapped(before))} if before else {}
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


class Swapped:
    """Inside, the layers hold copies of these buffers in place of their own."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def __enter__(self) -> None:
        self.own = {(layer, name): getattr(layer, name) for layer, name in self.buffers}
        for (layer, name), buffer in self.buffers.items():
            setattr(layer, name, buffer.clone())

    def __exit__(self, *error: Any) -> None:
        for (layer, name), buffer in self.own.items():
            setattr(layer, name, buffer)
