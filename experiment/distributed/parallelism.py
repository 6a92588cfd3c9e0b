"""How a model's training is spread over the processes. The loop knows only the `Parallelism` interface."""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import is_sharded
from experiment.distributed.batch_norm import synchronise_batch_norms
from experiment.distributed.gradients import GradientReducer
from experiment.distributed.group import Group

T = TypeVar("T")


class Parallelism:
    """The points at which training depends on how the model is spread over the processes.

    This base class is the implementation for one process. The methods stand in the order of their calls.
    Every process calls each method, so a subclass may send messages in any of them.
    """

    is_sharded = False

    def __init__(self, group: Group) -> None:
        self.group = group

    def shard_model(self, model: nn.Module) -> None:
        """Shard the parameters in place, if this kind of parallelism does, before weights are loaded."""

    def prepare_model(self, model: nn.Module) -> None:
        """Change the model in place, before its optimizers are made."""

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """Register any hooks that a new optimizer needs.

        Args:
            local_weight: Returns this process's fraction of the samples in the current step.
        """

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint as this process must load it. This is the inverse of `gather_state`."""
        return checkpoint

    def call_model(self, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, which calls the model to compute a loss. A backward pass must follow."""
        return work(*arguments)

    def backward_and_discard(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """Run the backward pass of `loss`, but leave the gradients of `parameters` as they were.

        This is for a batch that has no weight in the step. Its gradient may be NaN, but the other processes
        wait for the messages of its backward pass.
        """
        previous_gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if loss.requires_grad:
            loss.backward()
        for parameter, gradient in zip(parameters, previous_gradients, strict=True):
            parameter.grad = gradient

    def before_last_backward(self, optimizer: Optimizer) -> None:
        """Prepare for the backward pass that completes the gradients of `optimizer` for this step."""

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        """Sum the gradients of the optimizer's parameters over the processes.

        Return scalars that are all finite only if the losses of all processes are finite.
        """
        return losses

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        """Return the norm of all the parameters' gradients together, which is the same in every process."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return nn.utils.get_total_norm(dense) if dense else parameters[0].new_zeros(())

    def gradient_checks(self, parameters: list[Tensor]) -> list[Tensor]:
        """Return scalars that are all finite only if every gradient of the parameters is finite."""
        sums = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if not gradient.is_cpu or gradient.dtype != torch.float32:
                return [self.gradient_norm(parameters)]
            sums.append(gradient.sum())  # On a CPU, a sum costs a third of what a norm does.
        return sums

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        """Scale the gradients down to a total norm of at most `max_norm`, and return the norm before that."""
        norm = self.gradient_norm(parameters)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def end_update(self) -> None:
        """Forget the state of the current update, after the optimizer has taken its step or skipped it."""

    def sync_and_vote(self, model: nn.Module, vote: T | None) -> list[T]:
        """Copy the main process's buffers to all processes after a step, and return all their votes.

        A vote is a process's wish to stop or save. Those that are None are left out.
        """
        return [] if vote is None else [vote]

    def sync_buffers(self) -> None:
        """Copy the main process's buffers to all processes, before a validation or a plot."""

    def run_alone(self, work: Callable[[], T]) -> T:
        """Return `work()`, which may call the model, without gradients, differently in each process.

        In a validation, for example, one process may have fewer batches than another.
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
        """Stop using the group, which is about to end. The user may still call the model afterwards."""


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

    def prepare_model(self, model: nn.Module) -> None:
        """Copy the main process's weights to all, and note the buffers and the sparse parameters."""
        self.group.broadcast([*filterfalse(is_sharded, model.parameters()), *model.buffers()])
        if self.sync_batch_norm:
            synchronise_batch_norms(model)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                self.buffers[module, name] = buffer
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.sparse_parameters.add(module.weight)
            # These layers send messages during the backward pass too, and all messages need one order.
            if isinstance(module, nn.SyncBatchNorm):
                self.can_overlap = False

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """Average the gradients before `optimizer.step`, unless labrig's own update has summed them.

        A `train_step` may step the optimizer itself, and the copies of the model must not drift apart.
        """

        def average_gradients(optimizer: Optimizer, *arguments: Any) -> None:
            if self.is_summed(optimizer) or not (reducer := self.reducer_for(optimizer)):
                return
            for parameter in reducer.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(local_weight())
            reducer.finish(0)

        optimizer.register_step_pre_hook(average_gradients)

    def is_summed(self, optimizer: Optimizer) -> bool:
        """Return whether this update has summed the gradients of `optimizer`, alone or
        in a JointOptimizer.
        """
        if self.reduced_optimizer is None:
            return False
        first_group = optimizer.param_groups[0]  # A JointOptimizer lists the very groups of its members.
        return any(group is first_group for group in self.reduced_optimizer.param_groups)

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with this process's entries in place of those of the main process."""
        if self.group.is_main:
            return checkpoint
        return checkpoint | checkpoint["other_processes"][self.group.rank - 1]

    def before_last_backward(self, optimizer: Optimizer) -> None:
        """Have the gradients sent during the next backward pass, as they become ready, if that is safe."""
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

    def sync_and_vote(self, model: nn.Module, vote: T | None) -> list[T]:
        """Copy the main process's buffers to all processes, and return the votes that are not None."""
        return self.group.broadcast_and_vote(self.shared_buffers(), vote)

    def sync_buffers(self) -> None:
        """Copy the main process's buffers to all processes."""
        self.group.broadcast(self.shared_buffers())  # With `ema`, each process has averaged its own buffers.

    def gather_state(self, shared: dict[str, Any], per_process: dict[str, Any]) -> dict[str, Any] | None:
        """Return the checkpoint, with every process's entries, in the main process, and None in the rest."""
        states = self.group.gather(None if self.group.is_main else per_process)
        if not self.group.is_main:
            return None
        return shared | per_process | {"other_processes": states[1:]}

    def shared_buffers(self) -> list[Tensor]:
        """Return the model's buffers that are copied from the main process to the other processes.

        Every process must exchange as many bytes. So if a module replaces a buffer with one of another shape
        or dtype, the earlier tensor stays in the list, and each process keeps its own new one.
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
