"""Calling a sharded model, whichever of its methods the user's code calls first."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from concern.errors import InputError
from concern.tensors import map_tensors, tensors_in
from experiment.distributed.group import Group
from experiment.model.parameters import users_name
from experiment.sharding.gradients import GradientHooks
from experiment.sharding.order import BlockOrderCheck, ShardServer
from experiment.sharding.units import fsdp_modules_in, sharded_parameters_of
from experiment.sharding.writes import WriteCheck
from structure.joined import users_module

T = TypeVar("T")

MIXED_TENSORS_HINT = (
    "A sharded weight is whole only while its block runs. If the model reads one from outside, name other "
    "modules under `sharding.modules`; `modules: []` keeps all of them whole for the length of a pass."
)


class ShardedCalls:
    """Routes every call of a sharded model through FSDP's root module, and tracks which blocks are running.

    A block is a submodule that `fully_shard` was applied to. The constructor replaces methods of the model
    and of its blocks with wrappers.

    Args:
        root: The `Root` module around the model, to which `fully_shard` has been applied.
        autocast: The context for a call of the model that the training loop did not make.
        gradient_hooks: The hooks that scale this rank's gradients. They are attached to gathered parameters.
    """

    def __init__(
        self, root: Any, group: Group, autocast: AbstractContextManager[Any], gradient_hooks: GradientHooks
    ) -> None:
        """Wrap the methods of a sharded model, so that every call goes through `root`, FSDP's root module.

        `autocast` is the context for a call that the training loop did not make. `gradient_hooks` scale this
        rank's gradients.
        """
        model = root.model
        self.root = root
        self.autocast = autocast
        self.gradient_hooks = gradient_hooks
        self.blocks = fsdp_modules_in(model)
        self.block_parameters = [list(sharded_parameters_of(block)) for block in self.blocks]
        self.root_parameters = list(sharded_parameters_of(root))
        self.names = {
            module: users_name(model, name) or "the model" for name, module in model.named_modules()
        }
        self.running_blocks: list[int] = []  # The indices of the blocks that this process is inside.
        self.block_checks = [WriteCheck(parameters) for parameters in self.block_parameters]
        self.root_check = WriteCheck(self.root_parameters)
        self.is_in_root = False
        self.is_running_alone = False
        self.order_check = BlockOrderCheck([self.names[block] for block in self.blocks], group)
        self.shard_server = ShardServer(self.blocks, self.running_blocks, group)
        for index, block in enumerate(self.blocks):
            self.wrap_block(index, block)
        for module in {model, users_module(model)}:
            module.forward = wraps(module.forward)(partial(self.call_forward, module.forward))
        for module in filter(has_synced_gpus_option, model.modules()):
            module.generate = wraps(module.generate)(partial(self.call_generate, module.generate))

    def call_generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a transformers model's `generate`, with `synced_gpus` off in a validation or a plot.

        Under FSDP, transformers waits after each token for the other processes, which may not be generating.
        """
        if self.is_running_alone:
            kwargs["synced_gpus"] = False
        return generate(*args, **kwargs)

    def wrap_block(self, index: int, block: Any) -> None:
        """Wrap an FSDP block's `forward` and other public methods, so each runs with gathered weights.

        `index` is the block's position in `blocks`, by which the ranks identify it to each other.
        """
        # This hook must run before FSDP's, which starts the block's all-gather.
        block.register_forward_pre_hook(lambda *_: self.before_block(index), prepend=True)
        block.forward = wraps(block.forward)(partial(self.run_block, index, block.forward))
        for name in extra_public_methods(block):
            plain_method = getattr(block, name)
            setattr(block, name, wraps(plain_method)(partial(self.run_block, index, plain_method)))
            register_fsdp_forward_method(block, name)
            gathering_method = getattr(block, name)
            wrapper = partial(self.call_block_method, index, plain_method, gathering_method)
            setattr(block, name, wraps(plain_method)(wrapper))

    def run_in_root(self, work: Callable[[], T]) -> T:
        """Return `work()`, run as one forward pass of FSDP's root, so that it may call any part of the model.

        Every process must call this, and a backward pass must follow.
        """
        if self.is_in_root:
            return work()

        def checked_work() -> T:
            """Call `work` with gradient hooks on the root's parameters, and check that it changed none."""
            self.gradient_hooks.attach(self.root_parameters)
            result = work()
            self.root_check.compare()
            if self.order_check.checked_passes_left:
                self.require_unchanged()
            return clone_views(result)

        result = self.call_root(checked_work)
        self.order_check.after_pass()
        return result

    def call_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the model's `forward` inside FSDP's root, even if a hook or a Trainer calls from outside."""
        with self.autocast:
            if self.is_in_root:
                return forward(*args, **kwargs)
            result = self.run_in_root(partial(forward, *args, **kwargs))
        if torch.is_grad_enabled():
            self.root.reshard()
        else:
            self.root.reset_iter_state()
        return result

    def run_alone(self, work: Callable[[], T]) -> T:
        """Return `work()`, run without gradients. In it, each rank may call different parts of the model.

        This is for validation and plots. Every rank must call it, since each supplies its shards to the
        others until all have finished.
        """
        self.require_unchanged()
        self.is_running_alone = True
        try:
            with torch.no_grad():
                result = self.call_root(partial(self.shard_server.run, work))
        finally:
            self.is_running_alone = False
        self.root.reset_iter_state()  # Otherwise FSDP would prefetch blocks in the order of these calls.
        return result

    def call_root(self, work: Callable[[], T]) -> T:
        """Return `work()`, called as the forward pass of FSDP's root. An error about DTensors gets a hint."""
        self.is_in_root = True
        try:
            return self.root(work)
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(MIXED_TENSORS_HINT)
            raise
        finally:
            self.is_in_root = False

    def call_block_method(
        self,
        index: int,
        plain_method: Callable[..., Any],
        gathering_method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call a method of block `index` other than `forward`, with the block's weights gathered.

        `plain_method` is the method without FSDP's hooks, and `gathering_method` the same method with them.
        The plain one is used if the block is running already, or if the call comes from outside a forward
        pass.
        """
        if index in self.running_blocks or not self.is_in_root:
            return plain_method(*args, **kwargs)
        self.before_block(index)
        return gathering_method(*args, **kwargs)

    @torch.compiler.disable
    def before_block(self, index: int) -> None:
        """Coordinate with the other ranks before this rank runs block `index`.

        In validation and plots, this asks them for their shards of the block. In training, it records the
        block for the check that all ranks run the same blocks.
        """
        if self.is_running_alone:
            self.shard_server.before_block(index)
        else:
            self.order_check.before_block(index)

    def run_block(self, index: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of block `index`, whose weights are gathered, with the block marked as running."""
        self.running_blocks.append(index)
        try:
            return self.after_block(index, method(*args, **kwargs))
        finally:
            self.running_blocks.pop()

    @torch.compiler.disable
    def after_block(self, index: int, output: Any) -> Any:
        """Do the bookkeeping after block `index` has run, and return its `output` with views cloned.

        In training, this checks that the block did not modify its weights, and attaches the gradient hooks. A
        hook on the output reports when the backward pass reaches the block.
        """
        torch.clear_autocast_cache()  # The cache would keep a full copy of each block's weights.
        if not self.is_running_alone:
            self.block_checks[index].compare()
            self.gradient_hooks.attach(self.block_parameters[index])
        output = clone_views(output)
        if differentiable := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(
                differentiable, lambda _: self.before_backward_of(index), mode="any"
            )
        return output

    def before_backward_of(self, index: int) -> None:
        """Record that the backward pass has reached block `index`.

        InputError is raised if the gradient is taken within a forward pass, or with `create_graph`, since
        FSDP would then free weights that are still needed.
        """
        if self.is_in_root or torch.is_grad_enabled():
            raise InputError(
                f"a gradient is taken through `{self.names[self.blocks[index]]}` within a loss, a validation "
                "or a plot, which a block does not allow; name others under `sharding.modules`, or none"
            )
        self.order_check.before_backward_of(index)

    def require_unchanged(self) -> None:
        """Raise InputError if a forward pass has written into a gathered parameter.

        The write is lost when FSDP frees the gathered weight. Asking waits for the device, so after a run's
        first passes that is done only before the weights are scored or saved.
        """
        for check in (*self.block_checks, self.root_check):
            if parameter := check.written_parameter():
                raise InputError(
                    f"`{parameter.name}` of `{self.names[parameter.module]}` is changed during the forward "
                    "pass, which sharding would undo; make it a buffer, or train without `sharding`"
                )


def has_synced_gpus_option(module: nn.Module) -> bool:
    """Return whether `module` has a `generate` method that takes `synced_gpus`, as in transformers."""
    generate = getattr(type(module), "generate", None)
    return callable(generate) and "synced_gpus" in inspect.signature(generate).parameters


def extra_public_methods(block: nn.Module) -> list[str]:
    """Return the names of the public methods that the block's class adds to nn.Module, such as `inverse`.

    FSDP gathers weights only for `forward`, so these methods must be registered with it separately.
    """
    names = set()
    for base in type(block).__mro__:
        for name, value in vars(base).items():
            is_inherited = hasattr(nn.Module, name) or hasattr(FSDPModule, name)
            if inspect.isfunction(value) and not name.startswith("_") and not is_inherited:
                names.add(name)
    return sorted(names)


def clone_views(output: Any) -> Any:
    """Return `output` with each tensor cloned that is a view and requires a gradient.

    FSDP puts hooks on a sharded module's outputs. A view that is then changed in place would lose its hook.
    """

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not any(map(is_view, tensors_in(output))):
        return output
    return map_tensors(output, lambda tensor: tensor.clone() if is_view(tensor) else tensor)
