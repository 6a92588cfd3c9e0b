"""How a model's training is spread over the processes. The loop knows only the `Parallelism` interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import is_sharded
from experiment.distributed.batch_norm import synchronise_batch_norms
from experiment.distributed.gradients import GradientReducer
from experiment.distributed.group import Group
from experiment.distributed.own_steps import OwnSteps

T = TypeVar("T")


class Parallelism:
    """The points at which training depends on how the model is spread over the processes.

    This base class is the implementation for one process. The methods are listed in the order in which they
    are called. Every process calls each method, so a subclass may run collectives in any of them.
    """

    is_sharded = False

    def __init__(self, group: Group) -> None:
        self.group = group

    def shard_model(self, model: nn.Module) -> None:
        """Shard the parameters in place, before weights are loaded. Only the FSDP subclass does so."""

    def prepare_model(self, model: nn.Module) -> None:
        """Prepare the model for distributed training, before its optimizers are made. Here, do nothing."""

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """Register any hooks that a new optimizer needs.

        Args:
            local_weight: Returns this process's fraction of the samples in the current step.
        """

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with this rank's own per-rank entries, undoing `gather_state`."""
        return checkpoint

    def run_own_step(self, train_step: Callable[[Any], None], batches: list[Any]) -> None:
        """Call a user's `train_step`, which may run backward passes and step optimizers by itself."""
        train_step(batches)

    def managed_update(self) -> AbstractContextManager[None]:
        """Return the context for an update of labrig's, which weights and sums the gradients explicitly."""
        return nullcontext()

    def call_model(self, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, which calls the model to compute a loss. A backward pass must follow.

        The FSDP subclass overrides this to gather the model's weights around the call.
        """
        return work(*arguments)

    def backward_and_discard(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """Run the backward pass of `loss`, but leave the gradients of `parameters` as they were.

        This is for a batch that must not contribute to the step, as when all its labels are ignored. Its
        gradient may be NaN, but its backward pass must run, since the other ranks wait for its collectives.
        """
        previous_gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if loss.requires_grad:
            loss.backward()
        for parameter, gradient in zip(parameters, previous_gradients, strict=True):
            parameter.grad = gradient

    def before_last_backward(self, optimizer: Optimizer) -> None:
        """Prepare for the backward pass that completes the gradients of `optimizer` for this step.

        With gradient accumulation, only that last pass may overlap with the all-reduce of the gradients.
        """

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        """Sum the gradients of the optimizer's parameters over the processes.

        Return scalars that the caller checks for NaN and infinity: they are all finite only if the `losses`
        of all processes are. A single process has nothing to sum, and returns `losses`.
        """
        return losses

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        """Return the norm of all the parameters' gradients together, which is the same in every process."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return nn.utils.get_total_norm(dense) if dense else parameters[0].new_zeros(())

    def gradient_checks(self, parameters: list[Tensor]) -> list[Tensor]:
        """Return a few scalars to check for NaN and infinity, which is cheaper than checking gradients.

        They are all finite only if every gradient of the parameters is finite.
        """
        sums = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if not gradient.is_cpu or gradient.dtype != torch.float32:
                return [self.gradient_norm(parameters)]
            sums.append(gradient.sum())  # On a CPU, a sum costs a third of what a norm does.
        return sums

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        """Clip the gradients to a total norm of at most `max_norm`, and return their norm before clipping."""
        norm = self.gradient_norm(parameters)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def end_update(self) -> None:
        """Forget the state of the current update, after the optimizer has taken its step or skipped it."""

    def sync_buffers_and_stop_requests(self, model: nn.Module, stop_request: T | None) -> list[T]:
        """After a step, broadcast the model's buffers from rank 0, and return all ranks' requests to stop.

        `stop_request` is this rank's reason to end the run, or None if it has none. Requests that are None
        are left out of the result. One method does both jobs so that a single message can carry both.
        """
        return [] if stop_request is None else [stop_request]

    def sync_buffers(self) -> None:
        """Copy the main process's buffers to all processes, before a validation or a plot."""

    def run_alone(self, work: Callable[[], T]) -> T:
        """Return `work()`, a function in which each rank may call the model a different number of times.

        In a validation, for example, one rank may have fewer batches than another. `work` must not need
        gradients. Every rank must call this, since the ranks of a sharded model supply their shards to each
        other meanwhile.
        """
        return work()

    def gather_state(self, shared: dict[str, Any], per_process: dict[str, Any]) -> dict[str, Any] | None:
        """Return the checkpoint that this process must write, or None if it writes none.

        Args:
            shared: The entries that are the same in every process.
            per_process: The entries that may differ between processes.
        """
        return shared | per_process

    def close(self) -> None:
        """Stop using the process group, which is about to be destroyed. The model must stay callable."""


class Replicas(Parallelism):
    """Data parallelism: each process has a whole copy of the model, and a part of each batch."""

    def __init__(self, group: Group, sync_batch_norm: bool) -> None:
        super().__init__(group)
        self.sync_batch_norm = sync_batch_norm
        self.sparse_parameters: set[Tensor] = set()
        self.can_overlap = True  # Whether gradients may be sent while the backward pass is still running.
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self.reducers: dict[Optimizer, GradientReducer] = {}
        self.reduced_optimizer: Optimizer | None = None  # The optimizer whose gradients are summed already.
        self.own_steps = OwnSteps(group, self.reducer_for)

    def prepare_model(self, model: nn.Module) -> None:
        """Broadcast the weights and buffers from rank 0, and record the buffers and the sparse parameters.

        With `sync_batch_norm`, also convert the BatchNorm layers.
        """
        self.group.broadcast([*filterfalse(is_sharded, model.parameters()), *model.buffers()])
        if self.sync_batch_norm:
            synchronise_batch_norms(model)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                self.buffers[module, name] = buffer
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.sparse_parameters.add(module.weight)
            # These layers run collectives in the backward pass too, and all ranks must keep the same order.
            if isinstance(module, nn.SyncBatchNorm):
                self.can_overlap = False

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """Register a hook that averages the gradients over the ranks before `optimizer.step`.

        A user's `train_step` may step the optimizer itself, and the copies of the model must not drift apart.
        The hook does nothing if labrig's own update has summed the gradients already. `local_weight` returns
        this rank's fraction of the step's samples.
        """
        index = self.own_steps.add(optimizer, local_weight)

        def average_gradients(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
            return None if self.is_summed(optimizer) else self.own_steps.before_step(index, args, kwargs)

        optimizer.register_step_pre_hook(average_gradients)

    def run_own_step(self, train_step: Callable[[Any], None], batches: list[Any]) -> None:
        """Call a user's `train_step`, in which any gradient that it reads is averaged over the ranks."""
        self.own_steps.run(train_step, batches)

    def managed_update(self) -> AbstractContextManager[None]:
        """Return a context in which reading a gradient averages nothing."""
        return self.own_steps.watching(False)

    def is_summed(self, optimizer: Optimizer) -> bool:
        """Return whether the current update has already all-reduced the gradients of `optimizer`.

        The update may have done so for a JointOptimizer, which steps several optimizers, that contains this
        one.
        """
        if self.reduced_optimizer is None:
            return False
        first_group = optimizer.param_groups[0]  # A JointOptimizer has its members' own group objects.
        return any(group is first_group for group in self.reduced_optimizer.param_groups)

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with this rank's own entries, such as its buffers, instead of rank 0's."""
        if self.group.is_main:
            return checkpoint
        return checkpoint | checkpoint["other_processes"][self.group.rank - 1]

    def before_last_backward(self, optimizer: Optimizer) -> None:
        """Make the next backward pass all-reduce gradients as they become ready, if `can_overlap`."""
        if (reducer := self.reducer_for(optimizer)) and self.can_overlap:
            reducer.send_during_backward()

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        """Sum the gradients over the processes, and return a scalar that is NaN if any loss is not finite."""
        self.reduced_optimizer = optimizer
        if reducer := self.reducers.get(optimizer):
            return [reducer.finish(sum(losses))]
        return [torch.zeros_like(losses[0])]

    def end_update(self) -> None:
        """Forget which optimizer's gradients were summed."""
        self.reduced_optimizer = None

    def sync_buffers_and_stop_requests(self, model: nn.Module, stop_request: T | None) -> list[T]:
        """Broadcast the model's buffers from rank 0, and return the ranks' non-None stop requests."""
        return self.group.broadcast_and_gather(self.shared_buffers(), stop_request)

    def sync_buffers(self) -> None:
        """Copy the main process's buffers to all processes."""
        self.group.broadcast(self.shared_buffers())  # With `ema`, each process has averaged its own buffers.

    def gather_state(self, shared: dict[str, Any], per_process: dict[str, Any]) -> dict[str, Any] | None:
        """Gather all ranks' `per_process` entries. Return the checkpoint on rank 0, and None elsewhere."""
        states = self.group.gather(None if self.group.is_main else per_process)
        if not self.group.is_main:
            return None
        return shared | per_process | {"other_processes": states[1:]}

    def close(self) -> None:
        """Remove the hooks that watch a user's backward passes."""
        self.own_steps.close()

    def shared_buffers(self) -> list[Tensor]:
        """Return the model's buffers that are copied from the main process to the other processes.

        A broadcast needs the same number of bytes in every process. So if a module replaces a buffer with one
        of another shape or dtype, the old tensor stays in the list, and the new buffer is not synchronised.
        """
        for (module, name), previous in self.buffers.items():
            current = getattr(module, name, None)
            if current is not None and (current.shape, current.dtype) == (previous.shape, previous.dtype):
                self.buffers[module, name] = current
        return list(self.buffers.values())

    def reducer_for(self, optimizer: Optimizer) -> GradientReducer | None:
        """Return the reducer of the unsharded parameters that `optimizer` trains, or None if there are none.

        The reducer is made anew when those parameters change, as when a hook freezes some.
        """
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        trained_parameters = [
            parameter for parameter in parameters if parameter.requires_grad and not is_sharded(parameter)
        ]
        reducer = self.reducers.get(optimizer)
        if reducer and list(map(id, reducer.parameters)) != list(map(id, trained_parameters)):
            self.reducers.pop(optimizer).close()
        if trained_parameters and optimizer not in self.reducers:
            self.reducers[optimizer] = GradientReducer(trained_parameters, self.sparse_parameters)
        return self.reducers.get(optimizer)
