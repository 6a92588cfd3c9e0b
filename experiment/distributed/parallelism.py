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
    """The interface, and its implementation for one process. The methods are in the order of their calls.

    Every process calls each of them, so an implementation may communicate in any.
    """

    is_sharded = False

    def __init__(self, group: Group) -> None:
        self.group = group

    def shard_model(self, model: nn.Module) -> None:
        """Cut the parameters in place, before a file of weights is loaded into them."""

    def prepare_model(self, model: nn.Module) -> None:
        """Change the model in place, before its optimizers are made."""

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        """`local_weight()` is this process's fraction of the samples in the current step."""

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The checkpoint as this process must load it. It undoes `gather_state`."""
        return checkpoint

    def call_model(self, work: Callable[..., T], *arguments: Any) -> T:
        """Compute a loss, whose backward pass follows."""
        return work(*arguments)

    def backward_and_discard(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """For a batch that counts for nothing. Its gradient may be NaN, but others wait for the pass."""
        kept = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        if loss.requires_grad:
            loss.backward()
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient

    def before_last_backward(self, optimizer: Optimizer) -> None:
        """The next backward pass completes this optimizer's gradients."""

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        """Sum the gradients over the processes. Returns scalars that are finite only if all losses are."""
        return losses

    def gradient_norm(self, parameters: list[Tensor]) -> Tensor:
        """The norm of the whole gradient, which is the same in every process."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        dense = [one.coalesce().values() if one.is_sparse else one for one in gradients]
        return nn.utils.get_total_norm(dense) if dense else parameters[0].new_zeros(())

    def gradient_checks(self, parameters: list[Tensor]) -> list[Tensor]:
        """Scalars, of which at least one is not finite if any part of the gradient is not."""
        sums = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if not gradient.is_cpu or gradient.dtype != torch.float32:
                return [self.gradient_norm(parameters)]
            sums.append(gradient.sum())  # on a CPU, a third of the norm's cost
        return sums

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> Tensor:
        """Returns the norm before clipping."""
        norm = self.gradient_norm(parameters)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def end_update(self) -> None:
        """The optimizer has taken its step, or skipped it."""

    def sync_and_vote(self, model: nn.Module, vote: T | None) -> list[T]:
        """After a step, if there are several processes: make their buffers agree, and return their votes."""
        return [] if vote is None else [vote]

    def sync_buffers(self) -> None:
        """Before a validation or a plot: give all processes the same model."""

    def run_alone(self, work: Callable[[], T]) -> T:
        """Do work that may call the model, without gradients, in another way than the other processes do."""
        return work()

    def gather_state(self, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any] | None:
        """The checkpoint that this process writes, if it writes one. `own` may differ between processes."""
        return shared | own

    def close(self) -> None:
        """The group ends. The user may still call the model."""


class Replicas(Parallelism):
    """Data parallelism: each process has a whole copy of the model, and a part of each batch."""

    def __init__(self, group: Group, sync_batch_norm: bool) -> None:
        super().__init__(group)
        self.sync_batch_norm = sync_batch_norm
        self.sparse_parameters: set[Tensor] = set()
        self.can_overlap = True
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self.reducers: dict[Optimizer, GradientReducer] = {}
        self.reduced: Optimizer | None = None  # the optimizer whose gradients are summed already

    def prepare_model(self, model: nn.Module) -> None:
        self.group.broadcast([*filterfalse(is_sharded, model.parameters()), *model.buffers()])
        if self.sync_batch_norm:
            synchronise_batch_norms(model)
        for module in model.modules():
            self.buffers |= {(module, name): one for name, one in module.named_buffers(recurse=False)}
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                self.sparse_parameters.add(module.weight)
            # These send messages during the backward pass too, and all must be sent in one order.
            if isinstance(module, nn.SyncBatchNorm):
                self.can_overlap = False

    def prepare_optimizer(self, optimizer: Optimizer, local_weight: Callable[[], float]) -> None:
        def average_gradients(optimizer: Optimizer, *arguments: Any) -> None:
            """For a `train_step` that steps the optimizer itself: the copies must not drift apart."""
            if self.is_summed(optimizer) or not (reducer := self.reducer_for(optimizer)):
                return
            for parameter in reducer.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(local_weight())
            reducer.finish(0)

        optimizer.register_step_pre_hook(average_gradients)

    def is_summed(self, optimizer: Optimizer) -> bool:
        return optimizer in getattr(self.reduced, "joined", (self.reduced,))

    def scatter_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self.group.is_main:
            return checkpoint
        return checkpoint | checkpoint["other_processes"][self.group.rank - 1]

    def before_last_backward(self, optimizer: Optimizer) -> None:
        if (reducer := self.reducer_for(optimizer)) and self.can_overlap:
            reducer.send_during_backward()

    def reduce_gradients(self, optimizer: Optimizer, losses: list[Tensor]) -> list[Tensor]:
        self.reduced = optimizer
        if reducer := self.reducers.get(optimizer):
            return [reducer.finish(sum(losses))]
        return [torch.zeros_like(losses[0])]

    def end_update(self) -> None:
        self.reduced = None

    def sync_and_vote(self, model: nn.Module, vote: T | None) -> list[T]:
        return self.group.broadcast_and_vote(self.shared_buffers(), vote)

    def sync_buffers(self) -> None:
        self.group.broadcast(self.shared_buffers())  # with `ema`, each process has averaged its own

    def gather_state(self, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any] | None:
        states = self.group.gather(None if self.group.is_main else own)
        if not self.group.is_main:
            return None
        return shared | own | {"other_processes": states[1:]}

    def shared_buffers(self) -> list[Tensor]:
        """Every process must send as many bytes, so a buffer that changes its shape stays each one's own."""
        for (module, name), before in self.buffers.items():
            now = getattr(module, name, None)
            if now is not None and (now.shape, now.dtype) == (before.shape, before.dtype):
                self.buffers[module, name] = now
        return list(self.buffers.values())

    def reducer_for(self, optimizer: Optimizer) -> GradientReducer | None:
        """The reducer of the parameters that the optimizer trains now. A hook may have frozen some."""
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        trained = [one for one in parameters if one.requires_grad and not is_sharded(one)]
        reducer = self.reducers.get(optimizer)
        if reducer and list(map(id, reducer.parameters)) != list(map(id, trained)):
            self.reducers.pop(optimizer).close()
        if trained and optimizer not in self.reducers:
            self.reducers[optimizer] = GradientReducer(trained, self.sparse_parameters)
        return self.reducers.get(optimizer)
