"""Updating half-precision parameters in single precision, through master weights.

bfloat16 has three significant digits, so most updates of a fine-tuning would be rounded away. The model keeps
its dtypes, and so is the same in training, scoring and export. Only the optimizer sees the master weights.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import is_sharded, local_shard, place_like

log = logging.getLogger("labrig")


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


class MasterWeights:
    """The float32 copies of a run's half-precision parameters, each made at its parameter's first update."""

    def __init__(self, optimizers: Iterable[Optimizer], model: nn.Module) -> None:
        """Make each optimizer step on master weights. If nothing is in half precision, nothing is added."""
        self.masters: dict[Tensor, Tensor] = {}
        self.swaps: list[ExitStack] = []  # There are several if one optimizer's `step` calls another.
        optimizers = list(optimizers)
        optimized = [
            parameter
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
        if count := sum(parameter.numel() for parameter in filter(is_half, optimized)):
            log.info(f"{count:,} parameters are in half precision, and are updated through float32 copies")
        if count or any(map(is_half, model.parameters())):  # A frozen parameter may be unfrozen later.
            for optimizer in optimizers:
                optimizer.register_step_pre_hook(self.before_step)
                optimizer.register_step_post_hook(lambda *_: self.swap_out())

    @contextmanager
    def applied_to(self, optimizer: Optimizer) -> Iterator[None]:
        """In the block, the optimizer works on master weights. Afterwards the model gets them, rounded."""
        self.swap_in(optimizer)
        try:
            yield
        finally:
            self.swap_out()

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Swap the master weights in, and return the arguments of `step` with any closure wrapped."""

        def wrap(argument: Any) -> Any:
            is_closure = callable(argument) and argument is not optimizer
            return partial(self.call_closure, optimizer, argument) if is_closure else argument

        self.swap_in(optimizer)
        return tuple(map(wrap, args)), {key: wrap(value) for key, value in kwargs.items()}

    def call_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Return `closure()`, which runs the model in its own dtypes in the middle of an optimizer's step."""
        self.swap_out()
        loss = closure()
        self.swap_in(optimizer)
        return loss

    def swap_in(self, optimizer: Optimizer) -> None:
        """Give the optimizer master weights and float32 gradients in place of half ones, until `swap_out`."""
        swaps = ExitStack()
        self.swaps.append(swaps)
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if not is_half(parameter) or (parameter.grad is None and parameter not in self.masters):
                    continue
                master = self.current_master(parameter, optimizer.state.get(parameter, {}))
                swaps.callback(local_shard(parameter).detach().copy_, local_shard(master))
                if is_sharded(parameter):  # Setting `data` does not reach the shard inside a DTensor.
                    swaps.enter_context(parameter_replaced(optimizer, group["params"], index, master))
                    continue
                swaps.enter_context(data_replaced(parameter, master))
                if parameter.grad is not None:
                    swaps.enter_context(data_replaced(parameter.grad, parameter.grad.float()))

    def swap_out(self) -> None:
        """Undo the last `swap_in`, and round the master weights into the model's parameters."""
        with torch.no_grad():
            self.swaps.pop().close()

    def current_master(self, parameter: Tensor, state: dict[str, Any]) -> Tensor:
        """Return a parameter's float32 master weight, after taking over any values that other code has set.

        `state` is the optimizer's state for the parameter. It becomes float32 when the master weight is made.
        """
        master = self.masters.get(parameter)
        if master is None or master.shape != parameter.shape:
            master = self.masters[parameter] = parameter.detach().float()
            for key, value in state.items():
                if torch.is_tensor(value) and is_half(value):
                    state[key] = value.float()
            return master
        precise, rounded = local_shard(master), local_shard(parameter).detach()
        precise.copy_(precise.where(precise.to(rounded.dtype) == rounded, rounded))
        return master

    def state_dict(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the master weights of those of these parameters that have one, under the same names."""
        return {name: self.masters[value] for name, value in parameters.items() if value in self.masters}

    def load_state_dict(self, state: dict[str, Any], parameters: dict[str, Tensor]) -> None:
        """Restore the master weights that `state_dict` returned for these parameters."""
        for name, parameter in parameters.items():
            if name in state and is_half(parameter):
                master = self.masters[parameter] = parameter.detach().float()
                master.copy_(place_like(master, state[name]))


@contextmanager
def data_replaced(tensor: Tensor, data: Tensor) -> Iterator[None]:
    """In the block, the tensor has the memory and the dtype of `data`."""
    original, tensor.data = tensor.data, data
    try:
        yield
    finally:
        tensor.data = original


@contextmanager
def parameter_replaced(optimizer: Optimizer, group: list[Any], index: int, master: Tensor) -> Iterator[None]:
    """In the block, `master` has the place, the gradient and the optimizer's state of `group[index]`."""

    def hand_over(source: Tensor, target: Tensor) -> None:
        group[index] = target
        if source in optimizer.state:
            optimizer.state[target] = optimizer.state.pop(source)

    parameter = group[index]
    master.grad = None if parameter.grad is None else parameter.grad.float()
    hand_over(parameter, master)
    try:
        yield
    finally:
        hand_over(master, parameter)
        master.grad = None


class GradientSums:
    """Float32 sums of the half-precision gradients of a step's batches.

    In half precision, a batch's gradient is rounded away once the sum is a few hundred times as large.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(filter(is_half, parameters))
        self.sums: dict[Tensor, Tensor] = {}

    def take(self) -> None:
        """Move each parameter's gradient into its sum."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                gradient, parameter.grad = parameter.grad.float(), None
                self.sums[parameter] = gradient + self.sums[parameter] if parameter in self.sums else gradient

    def give_back(self) -> None:
        """Make each sum its parameter's gradient, to which the step's last backward pass then adds."""
        while self.sums:
            parameter, total = self.sums.popitem()
            parameter.grad = total.to(parameter.dtype)


def widen_gradients(parameters: Iterable[Any]) -> None:
    """Convert half-precision gradients to float32, in which a GradScaler can unscale them without loss."""
    for parameter in parameters:
        if (gradient := parameter.grad) is None or not is_half(gradient):
            continue
        if is_sharded(parameter):
            parameter.grad_dtype = None
            parameter.grad = gradient.float()
        else:
            # Older versions of torch have no `grad_dtype`. The new tensor leaves the old one to its owner.
            parameter.grad = gradient.detach()
            parameter.grad.data = gradient.float()
