"""Calling a sharded model, from whichever of its methods the user's code begins."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from concern.errors import InputError
from concern.shards import local, placed_like
from concern.tensors import identical, map_tensors, tensors_in
from experiment.distributed.group import Group
from experiment.model.parameters import users_name
from experiment.sharding.gradients import GradientHooks
from experiment.sharding.order import Lending, SameOrder
from experiment.sharding.units import Slot, slots_of, units_in
from structure.joined import users_module

T = TypeVar("T")

MIXED_TENSORS = (
    "A sharded weight is whole only while its block runs. If the model reads one from outside, name other "
    "modules under `sharding.modules`; `modules: []` keeps all of them whole for the length of a pass."
)


class ShardedCalls:
    """
    Args:
        autocast: For a call of the model that the loop did not make.
    """

    def __init__(self, root: Any, group: Group, autocast: AbstractContextManager[Any]) -> None:
        self.root, self.autocast, model = root, autocast, root.model
        self.blocks = units_in(model)
        self.slots = [list(slots_of(block)) for block in self.blocks]
        self.root_slots = list(slots_of(root))
        self.names = {
            module: users_name(model, name) or "the model" for name, module in model.named_modules()
        }
        self.running: list[int] = []  # the indices of the blocks that this process is inside
        self.is_in_root = self.is_lending = False
        self.order = SameOrder([self.names[block] for block in self.blocks], group)
        self.lending = Lending(self.blocks, self.running, group)
        self.gradients = GradientHooks()
        for index, block in enumerate(self.blocks):
            self.watch_block(index, block)
        for module in {model, users_module(model)}:
            module.forward = wraps(module.forward)(partial(self.call_directly, module.forward))
        for module in filter(generates_in_step, model.modules()):
            module.generate = wraps(module.generate)(partial(self.generate, module.generate))

    def generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP, transformers waits after each token for the others, which may not be generating."""
        if self.is_lending:
            kwargs["synced_gpus"] = False
        return method(*args, **kwargs)

    def watch_block(self, index: int, block: Any) -> None:
        block.register_forward_pre_hook(lambda *_: self.before_block(index), prepend=True)  # ahead of FSDP's
        block.forward = wraps(block.forward)(partial(self.run_block, index, block.forward))
        for name in other_methods(block):  # such as a flow's `inverse`
            plain = getattr(block, name)
            setattr(block, name, wraps(plain)(partial(self.run_block, index, plain)))
            register_fsdp_forward_method(block, name)
            setattr(block, name, wraps(plain)(partial(self.call_method, index, plain, getattr(block, name))))

    def in_root(self, work: Callable[[], T]) -> T:
        """Every process must call this, and a backward pass must follow."""
        if self.is_in_root:
            return work()

        def watched() -> T:
            self.gradients.attach(self.root_slots)
            result = work()
            self.require_unchanged(self.root_slots)
            return without_views(result)

        result = self.call_root(watched)
        self.order.after_pass()
        return result

    def call_directly(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The model's forward, which a hook or a Trainer may call."""
        with self.autocast:
            if self.is_in_root:
                return forward(*args, **kwargs)
            result = self.in_root(partial(forward, *args, **kwargs))
        if torch.is_grad_enabled():
            self.root.reshard()
        else:
            self.root.reset_iter_state()
        return result

    def run_alone(self, work: Callable[[], T]) -> T:
        """Every process must call this. Each one's work may use the model as it likes, without gradients."""
        self.is_lending = True
        try:
            with torch.no_grad():
                result = self.call_root(partial(self.lending.run, work))
        finally:
            self.is_lending = False
        self.root.reset_iter_state()  # FSDP would prefetch by the order of these calls
        return result

    def call_root(self, work: Callable[[], T]) -> T:
        self.is_in_root = True
        try:
            return self.root(work)
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(MIXED_TENSORS)
            raise
        finally:
            self.is_in_root = False

    def call_method(
        self,
        index: int,
        plain: Callable[..., Any],
        gathering: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if index in self.running or not self.is_in_root:
            return plain(*args, **kwargs)
        self.before_block(index)
        return gathering(*args, **kwargs)

    @torch.compiler.disable
    def before_block(self, index: int) -> None:
        (self.lending if self.is_lending else self.order).before_block(index)

    def run_block(self, index: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(index)
        try:
            return self.after_block(index, method(*args, **kwargs))
        finally:
            self.running.pop()

    @torch.compiler.disable
    def after_block(self, index: int, output: Any) -> Any:
        torch.clear_autocast_cache()  # it would keep a whole copy of each block's weights
        if not self.is_lending:
            self.require_unchanged(self.slots[index])
            self.gradients.attach(self.slots[index])
        output = without_views(output)
        if tracked := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(
                tracked, lambda _: self.before_backward_of(index), mode="any"
            )
        return output

    def before_backward_of(self, index: int) -> None:
        if self.is_in_root or torch.is_grad_enabled():  # FSDP would free weights that are still needed
            raise InputError(
                f"a gradient is taken through `{self.names[self.blocks[index]]}` within a loss, a validation "
                "or a plot, which a block does not allow; name others under `sharding.modules`, or none"
            )
        self.order.before_backward_of(index)

    def require_unchanged(self, slots: list[Slot]) -> None:
        """What a forward pass writes into a gathered weight is dropped with it."""
        if not self.order.checks_left:
            return
        for slot in slots:
            now = local(placed_like(slot.shard, slot.gathered))
            if not identical(now, local(slot.shard).to(now)):
                raise InputError(
                    f"`{slot.name}` of `{self.names[slot.owner]}` is changed during the forward pass, which "
                    "sharding would undo; make it a buffer, or train without `sharding`"
                )


def generates_in_step(module: nn.Module) -> bool:
    generate = getattr(type(module), "generate", None)
    return callable(generate) and "synced_gpus" in inspect.signature(generate).parameters


def other_methods(block: nn.Module) -> list[str]:
    """The public ones that its class adds to torch's."""
    classes = [one for one in type(block).__mro__ if not one.__module__.startswith("torch.")]
    names = {name for one in classes for name, value in vars(one).items() if inspect.isfunction(value)}
    return sorted(name for name in names if not (name.startswith("_") or hasattr(nn.Module, name)))


def without_views(output: Any) -> Any:
    """FSDP hooks a unit's outputs. A view that is then changed in place would lose its hook."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not any(map(is_view, tensors_in(output))):
        return output
    return map_tensors(output, lambda tensor: tensor.clone() if is_view(tensor) else tensor)
