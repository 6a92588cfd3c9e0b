"""Activation checkpointing: chosen modules run again in the backward pass, which saves memory."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.memory import return_large_blocks_at_once
from experiment.model.blocks import choose_blocks
from experiment.model.modes import keeps_statistics

Buffers = dict[tuple[nn.Module, str], Tensor]


@contextmanager
def activation_checkpointing(model: nn.Module, patterns: bool | Sequence[str]) -> Iterator[None]:
    """Within the `with` block, apply activation checkpointing to the modules that match the patterns.

    True stands for the model's repeated blocks. The modules are not wrapped in others, so their parameters
    keep their names.
    """
    modules = choose_blocks(model, patterns, "activation_checkpointing")
    if patterns is True and not modules:
        raise InputError("`activation_checkpointing`: the model has no repeated blocks; list modules by name")
    if modules and all(parameter.is_cpu for parameter in model.parameters()):
        return_large_blocks_at_once()  # The kept inputs would otherwise leave the freed activations as holes.
    with ExitStack() as stack:
        for module in modules:
            stack.callback(restore_forward, module, vars(module).get("forward"))
            module.forward = partial(call_checkpointed, module, module.forward)
        yield


@contextmanager
def checkpoints_with_gradients(has_inner_loss: bool) -> Iterator[None]:
    """Within the `with` block, give gradients to the layers in a model's own reentrant checkpoints.

    torch's reentrant checkpoint is left out of the backward pass if none of its inputs needs a gradient, as
    behind frozen layers. Such a call is made with the other kind of checkpoint, which has no such condition.
    So is every call if the model `has_inner_loss`, which it computes from values that its layers do not
    return. A reentrant checkpoint gives no gradient to those.
    """
    original = inspect.getattr_static(CheckpointFunction, "apply")

    def apply(cls: type, *args: Any) -> Any:
        is_connected = any(isinstance(value, Tensor) and value.requires_grad for value in args)
        is_sound = is_connected and not has_inner_loss
        if is_sound or cls is not CheckpointFunction or not torch.is_grad_enabled():
            return original.__get__(None, cls)(*args)
        function, preserve_rng_state, *inputs = args
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    function_class: Any = CheckpointFunction
    function_class.apply = classmethod(apply)
    try:
        yield
    finally:
        function_class.apply = original


def restore_forward(module: nn.Module, instance_forward: Any) -> None:
    """Undo activation checkpointing by removing the `forward` that was set on the module instance.

    `instance_forward` is the instance's own earlier `forward` attribute, or None if it used its class's.
    """
    del module.forward
    if instance_forward:
        module.forward = instance_forward


def wrapped_forward(module: nn.Module, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Return `wrap(module.forward)`, except that any activation checkpointing stays outside the wrapper."""
    forward = module.forward
    if isinstance(forward, partial) and forward.func is call_checkpointed:
        return partial(call_checkpointed, module, wrap(forward.args[1]))
    return wrap(forward)


def call_checkpointed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's `forward` so that it keeps no activations, and runs again in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The recomputation must see the same running statistics as the first pass, and not update them again.
    statistics = {
        (layer, name): buffer.clone()
        for layer in module.modules()
        if layer.training and keeps_statistics(layer)
        for name, buffer in layer.named_buffers(recurse=False)
    }
    options: dict[str, Any] = {}
    if statistics:
        options["context_fn"] = lambda: (nullcontext(), TemporaryBuffers(statistics))
    if any(map(is_cache, [*args, *kwargs.values()])):
        forward = repeatable(forward, args, kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


def repeatable(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """Return `forward`, changed so that a repeated call finds the arguments' caches as the first one did.

    A layer of transformers appends its keys and values to its cache, which may hold a learnt prefix.
    """
    earlier_args, earlier_kwargs = with_copied_caches([list(args), kwargs])
    calls = itertools.count()

    def call(*args: Any, **kwargs: Any) -> Any:
        if next(calls):
            return forward(*with_copied_caches(earlier_args), **with_copied_caches(earlier_kwargs))
        return forward(*args, **kwargs)

    return call


def is_cache(value: Any) -> bool:
    """Return whether this is one of transformers' caches of keys and values, or a layer of one."""
    names = ("Cache", "CacheLayerMixin")
    return any(is_library_instance(value, "transformers.cache_utils", name) for name in names)


def with_copied_caches(value: Any) -> Any:
    """Return a value in which each cache, list and dict is a copy that shares the original's tensors."""
    if type(value) is list:
        return list(map(with_copied_caches, value))
    if type(value) is dict:
        return {key: with_copied_caches(item) for key, item in value.items()}
    if is_cache(value):
        value = copy.copy(value)
        vars(value).update(with_copied_caches(vars(value)))
    return value


class TemporaryBuffers:
    """A context that temporarily replaces layers' buffers with copies of the given tensors.

    Activation checkpointing recomputes a forward pass inside it, so that running statistics are not updated
    twice.
    """

    def __init__(self, buffers: Buffers) -> None:
        """Store the tensors whose copies replace the layers' buffers inside the context."""
        self.buffers = buffers
        self.current_buffers: Buffers = {}

    def __enter__(self) -> None:
        self.current_buffers = {(layer, name): getattr(layer, name) for layer, name in self.buffers}
        for (layer, name), buffer in self.buffers.items():
            setattr(layer, name, buffer.clone())

    def __exit__(self, *error: Any) -> None:
        for (layer, name), buffer in self.current_buffers.items():
            setattr(layer, name, buffer)
