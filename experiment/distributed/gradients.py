"""Summing gradients over the processes, while the backward pass is still running.

DistributedDataParallel does not fit here. It regroups its buckets after the first step, which changes the
order of sums, so a resumed run would differ from a straight one. It also sees only losses that come through
the model's `forward`, and serves one optimizer.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.errors import InputError

BUCKET_BYTES = 25 << 20


class Bucket:
    """Gradients in one flat tensor, followed by a count for each of the processes that made one."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes) + 1)
        *parts, self.users, self.alarm = self.flat.split([*sizes, len(sizes), 1])
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self.work: Any = None

    def send(self) -> None:
        made = [parameter.grad for parameter in self.parameters]
        self.unused = {index for index, one in enumerate(made) if one is None}
        self.users.fill_(1)
        for index in self.unused:
            self.views[index].zero_()
            self.users[index].zero_()
        if gradients := [one.to_dense() if one.is_sparse else one for one in made if one is not None]:
            views = [view for index, view in enumerate(self.views) if index not in self.unused]
            torch._foreach_copy_(views, gradients)
        self.work = dist.all_reduce(self.flat, async_op=True)

    def receive(self, sparse: set[nn.Parameter]) -> None:
        """A parameter that no process used keeps no gradient, so the optimizer leaves it alone."""
        self.work.wait()
        self.work = None
        users = self.users.tolist() if self.unused else []
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if index not in self.unused or users[index]:
                parameter.grad = view.to_sparse(1) if sparse and parameter in sparse else view


class Exchange:
    """For one optimizer's parameters. Buckets leave in a fixed order, the last layers' first."""

    def __init__(self, parameters: list[nn.Parameter], model: nn.Module) -> None:
        self.parameters = parameters
        self.buckets = [Bucket(alike) for alike in cut_up(parameters[::-1])]
        embeddings = (nn.Embedding, nn.EmbeddingBag)
        self.sparse: Any = {
            one.weight for one in model.modules() if isinstance(one, embeddings) and one.sparse
        }
        # Those layers talk during the backward pass too, and all must send their messages in one order.
        self.overlaps = not any(isinstance(one, nn.SyncBatchNorm) for one in model.modules())
        self.next_bucket: int | None = None
        self.hooks = [
            parameter.register_post_accumulate_grad_hook(self.on_gradient)
            for bucket in self.buckets[:-1]
            for parameter in bucket.parameters
        ]
        self.places = {one: index for index, bucket in enumerate(self.buckets) for one in bucket.parameters}

    def expect_last_pass(self) -> None:
        """From now on, send each bucket as soon as it is whole."""
        self.missing = [set(bucket.parameters) for bucket in self.buckets]
        self.next_bucket = 0 if self.overlaps else None

    def on_gradient(self, parameter: Any) -> None:
        if self.next_bucket is None:
            return
        if self.places[parameter] < self.next_bucket:
            raise InputError(
                "a parameter got its gradient in two parts, after the first had gone to the other processes; "
                "pass use_reentrant=False to torch.utils.checkpoint"
            )
        self.missing[self.places[parameter]].discard(parameter)
        while not self.missing[self.next_bucket]:  # the last is never whole, as it has no hooks
            self.buckets[self.next_bucket].send()
            self.next_bucket += 1

    def finish(self, loss: Tensor | float) -> Tensor:
        """Send the rest and wait for all. Returns 0, or NaN if any process's `loss` is not finite."""
        alarm, self.next_bucket = self.buckets[-1].alarm, None
        alarm.zero_().add_(loss * 0)
        for bucket in self.buckets:
            if bucket.work is None:
                bucket.send()
        for bucket in self.buckets:
            bucket.receive(self.sparse)
        return alarm[0].real.clone()

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()


class Exchanges:
    """An Exchange for each optimizer."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_optimizer: dict[Optimizer, Exchange] = {}
        self.summed: Optimizer | None = None  # whose present gradients are those of all processes

    def of(self, optimizer: Optimizer) -> Exchange | None:
        trained = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
        old = self.by_optimizer.pop(optimizer, None)
        if old and list(map(id, old.parameters)) != list(map(id, trained)):  # a hook froze or thawed some
            old.close()
            old = None
        if trained:
            self.by_optimizer[optimizer] = old or Exchange(trained, self.model)
        return self.by_optimizer.get(optimizer)

    def expect_last_pass(self, optimizer: Optimizer) -> None:
        if exchange := self.of(optimizer):
            exchange.expect_last_pass()

    def finish(self, optimizer: Optimizer, loss: Any) -> Tensor:
        self.summed, exchange = optimizer, self.by_optimizer.get(optimizer)
        return exchange.finish(loss) if exchange else torch.zeros_like(loss)

    def before_step(self, optimizer: Optimizer, share: float) -> None:
        """For a `train_step` that calls an optimizer itself: the processes must not drift apart."""
        if self.summed is not optimizer and (exchange := self.of(optimizer)):
            for parameter in exchange.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(share)
            exchange.finish(0)


def cut_up(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    filling: dict[Any, list[nn.Parameter]] = {}
    sizes: dict[Any, int] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.nbytes
        if sizes[kind] >= BUCKET_BYTES:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()
