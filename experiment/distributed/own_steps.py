"""Averaging the gradients of a user's `train_step` that runs its own backward passes and optimizer steps.

Averaging after every backward pass would cost an all-reduce for each accumulated batch, and would hang if one
process skipped a pass. So the gradients are averaged when the user's code first reads one of them, as
clipping does, and before the optimizer's step. Averaging more often does no harm, since the weights of the
processes add up to 1: the part of a gradient that is the same everywhere stays as it is.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import is_sharded
from experiment.distributed.gradients import GradientReducer
from experiment.distributed.group import Group

FINISHED, AHEAD = -1, -2  # These are the values of `Status.request` that are no optimizer's index.
TORCH_GRAD: Any = Tensor.grad  # This descriptor reaches a parameter's `grad` without being observed.


@dataclass
class GradientState:
    """What has happened in this process to one optimizer's gradients, since that optimizer's last step."""

    optimizer: Optimizer
    local_weight: Callable[[], float]  # Returns this process's fraction of the step's samples.
    has_local_part: bool = False  # Whether a backward pass has added to them since they were last averaged.
    assigned: set[Tensor] = field(default_factory=set)  # The parameters whose `grad` the user has set.
    was_averaged: bool = False  # Whether they were averaged in the current `train_step`.
    has_missed_read: bool = False  # Whether only other processes read the average, and may have edited it.


class Status(NamedTuple):
    """The message that the processes exchange to agree on which gradients to average."""

    # The index of the optimizer whose gradients it reads. Or FINISHED, if it is at an optimizer's step or at
    # the end of `train_step`. Or AHEAD, if it waits for others that have yet to run its backward passes.
    request: int
    passes: int = 0  # The number of its backward passes in this `train_step`.
    has_local_part: int = False  # This and the next are about the optimizer that it is going to step.
    has_missed_read: int = False


class OwnSteps:
    """The runner of a user's `train_step`, which averages the processes' gradients before any read."""

    def __init__(self, group: Group, reducer_for: Callable[[Optimizer], GradientReducer | None]) -> None:
        self.group = group
        self.reducer_for = reducer_for
        self.gradients: list[GradientState] = []  # The processes name an optimizer by its index in this list.
        self.owners: dict[Tensor, int] = {}  # For each watched parameter, the index of its optimizer.
        self.passes: Counter[Tensor] = Counter()  # How often each got a gradient in this `train_step`.
        self.hooks: list[Any] = []
        self.is_watching = False

    def add(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> int:
        """Start to keep track of an optimizer's gradients, and return its index."""
        self.gradients.append(GradientState(optimizer, local_weight))
        return len(self.gradients) - 1

    def run(self, train_step: Callable[[Any], None], batches: Any) -> None:
        """Call `train_step(batches)`, in which reading a gradient gives the average over the processes."""
        for index, gradients in enumerate(self.gradients):
            gradients.was_averaged = False
            groups = gradients.optimizer.param_groups
            for parameter in (parameter for group in groups for parameter in group["params"]):
                if parameter not in self.owners and not is_sharded(parameter):
                    self.owners[parameter] = index
                    self.add_hook(parameter)
        self.passes.clear()
        with self.watching(True):
            train_step(batches)
        self.wait_for_readers()

    def add_hook(self, parameter: Tensor) -> None:
        """Call `on_backward` whenever the parameter gets a gradient, even if it is still frozen now."""
        if parameter.is_floating_point() or parameter.is_complex():
            is_trained = parameter.requires_grad
            parameter.requires_grad_()
            self.hooks.append(parameter.register_post_accumulate_grad_hook(self.on_backward))
            parameter.requires_grad_(is_trained)

    @contextmanager
    def watching(self, is_watching: bool) -> Iterator[None]:
        """In the block, observe every use of a parameter's `grad` if `is_watching`, and otherwise none.

        torch has no hook for that. A TorchFunctionMode would see it, but would slow down every other call,
        and change which kernels some layers choose. So the class Parameter gets a temporary property.
        """
        previous = self.is_watching
        self.set_watching(is_watching)
        try:
            yield
        finally:
            self.set_watching(previous)

    def set_watching(self, is_watching: bool) -> None:
        """Give `nn.Parameter` the property `grad` that observes reads and assignments, or remove it."""
        if is_watching and not self.is_watching:
            nn.Parameter.grad = property(self.read, self.assign, TORCH_GRAD.__delete__)  # type: ignore[assignment]
        elif self.is_watching and not is_watching:
            del nn.Parameter.grad
        self.is_watching = is_watching

    def on_backward(self, parameter: Tensor) -> None:
        """Record that a backward pass has added this process's own gradient to the parameter."""
        if self.is_watching:
            self.gradients[self.owners[parameter]].has_local_part = True
            self.passes[parameter] += 1

    def assign(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Set a parameter's `grad`. Unless it replaces an average, it counts as this process's own."""
        if gradient is not None and (index := self.owners.get(parameter)) is not None:
            gradients = self.gradients[index]
            if not gradients.was_averaged or TORCH_GRAD.__get__(parameter) is None:
                gradients.assigned.add(parameter)
        TORCH_GRAD.__set__(parameter, gradient)

    def read(self, parameter: Tensor) -> Tensor | None:
        """Return a parameter's `grad`, after averaging all of its optimizer's gradients if that is due."""
        if (index := self.owners.get(parameter)) is not None:
            gradients = self.gradients[index]
            if gradients.has_local_part or parameter in gradients.assigned:
                status = Status(index, max(self.passes.values(), default=0))
                while any(other.request >= 0 and other.passes < status.passes for other in self.meet(status)):
                    status = status._replace(request=AHEAD)
        return TORCH_GRAD.__get__(parameter)

    def meet(self, status: Status) -> list[Status]:
        """Return the status of every process, after averaging the gradients that any of them reads."""
        statuses = [Status(*row) for row in self.group.all_gather_numbers(list(map(int, status)))]
        for index in sorted({other.request for other in statuses if other.request >= 0}):
            gradients = self.gradients[index]
            self.average(gradients, gradients.local_weight())
            gradients.has_missed_read = status.request == FINISHED
        return statuses

    def wait_for_readers(self, stepped: GradientState | None = None) -> list[Status]:
        """Join each averaging that another process asks for, and return all statuses once all have finished.

        Only some processes may read a gradient, as when the first logs it or another ran no backward pass.
        `stepped` is the state of the optimizer whose step comes next, if one does.
        """
        status = Status(FINISHED)
        while True:
            if stepped:
                has_local_part = stepped.has_local_part or bool(stepped.assigned)
                status = Status(FINISHED, 0, has_local_part, stepped.has_missed_read)
            statuses = self.meet(status)
            if all(other.request == FINISHED for other in statuses):
                return statuses

    def before_step(self, index: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Average an optimizer's gradients, and return the arguments of its `step` with any closure wrapped.

        Gradients that were read are averaged again, since the processes may have edited them differently.
        """
        gradients = self.gradients[index]
        _, _, has_local, has_missed = zip(*self.wait_for_readers(gradients), strict=True)
        weight = gradients.local_weight()
        # If only some processes read the average, they may have edited it, so all take the first reader's.
        if any(has_missed) and not all(has_missed) and not any(has_local):
            weight = float(self.group.rank == has_missed.index(0))
        self.average(gradients, weight)
        gradients.was_averaged = gradients.has_missed_read = False

        def wrap(argument: Any) -> Any:
            is_closure = callable(argument) and argument is not gradients.optimizer
            return partial(self.call_closure, index, argument) if is_closure else argument

        return tuple(map(wrap, args)), {key: wrap(value) for key, value in kwargs.items()}

    def call_closure(self, index: int, closure: Callable[[], Any]) -> Any:
        """Call an optimizer's closure, and average its gradients and its loss, by which LBFGS decides."""
        loss = closure()
        self.before_step(index, (), {})
        if loss is None:
            return None
        value = loss.item() if torch.is_tensor(loss) else loss
        mean = sum(self.group.all_gather(value * self.gradients[index].local_weight()))
        return torch.full_like(loss, mean) if torch.is_tensor(loss) else mean

    def average(self, gradients: GradientState, weight: float) -> None:
        """Replace the gradients by their weighted sum over the processes. `weight` is this process's."""
        gradients.has_local_part, gradients.was_averaged = False, True
        gradients.assigned.clear()
        if not (reducer := self.reducer_for(gradients.optimizer)):
            return
        with self.watching(False), torch.no_grad():
            local_gradients = [parameter.grad for parameter in reducer.parameters]
            for gradient in local_gradients:
                if gradient is not None:
                    gradient.mul_(weight)
            reducer.finish(0)
            # The user may keep a gradient, so it must not lie in a bucket, which the next sum overwrites.
            for parameter, gradient in zip(reducer.parameters, local_gradients, strict=True):
                if (summed := parameter.grad) is not None and not summed.is_sparse:
                    is_reusable = gradient is not None and not gradient.is_sparse
                    parameter.grad = gradient.copy_(summed) if is_reusable else summed.clone()  # type: ignore[union-attr]

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        while self.hooks:
            self.hooks.pop().remove()
