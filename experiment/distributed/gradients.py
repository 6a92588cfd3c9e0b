"""Summing gradients over the processes, while the backward pass is still running.

DistributedDataParallel does not fit here. It regroups its buckets after the first step, which changes the
order of sums, so a resumed run would differ from an uninterrupted one. It also sees only losses that come
through the model's `forward`, and serves one optimizer.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from concern.errors import InputError

BUCKET_BYTES = 25 << 20


class Bucket:
    """A flat buffer in which the gradients of several parameters are summed over the processes.

    It holds the gradients, then for each parameter the number of processes that used it, and last a flag
    that turns NaN if any process's loss is not finite.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        """Allocate one flat buffer for the all-reduce, and a view into it for each parameter's gradient."""
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes) + 1)
        *parts, self.use_counts, self.loss_flag = self.flat.split([*sizes, len(sizes), 1])
        # Optimizers expect a gradient in its parameter's memory layout, which may be channels-last.
        self.gradients = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self.unused: set[int] = set()  # The indices of the parameters that got no gradient in this process.
        self.work: Any = None  # The all-reduce that is under way, if any.

    def send(self) -> None:
        """Copy the parameters' gradients into the buffer, and start its asynchronous all-reduce."""
        self.unused.clear()
        self.use_counts.fill_(1)
        for index, (parameter, buffer) in enumerate(zip(self.parameters, self.gradients, strict=True)):
            if (gradient := parameter.grad) is None:
                self.unused.add(index)
                self.use_counts[index].zero_()
                buffer.zero_()
            else:
                buffer.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        self.work = dist.all_reduce(self.flat, async_op=True)

    def receive(self, sparse_parameters: set[Tensor]) -> None:
        """Wait for the all-reduce, and set each parameter's `grad` to its summed gradient.

        A parameter that no process used keeps a `grad` of None, so the optimizer skips it. The
        `sparse_parameters` get a sparse gradient.
        """
        self.work.wait()
        self.work = None
        use_counts = self.use_counts.tolist() if self.unused else []  # Reading them causes a GPU sync.
        for index, (parameter, gradient) in enumerate(zip(self.parameters, self.gradients, strict=True)):
            if index not in self.unused or use_counts[index]:
                parameter.grad = gradient.to_sparse(1) if parameter in sparse_parameters else gradient


class GradientReducer:
    """Sums the gradients of one optimizer's parameters over the processes, in buckets.

    The buckets are sent in a fixed order, starting with the last layers, whose gradients are ready first.

    Args:
        sparse_parameters: The parameters whose optimizer expects a sparse gradient.
    """

    def __init__(self, parameters: list[nn.Parameter], sparse_parameters: set[Tensor]) -> None:
        """Group the parameters into buckets, and register the hooks that all-reduce them during backward."""
        self.parameters = parameters
        self.sparse_parameters = sparse_parameters
        self.buckets = [Bucket(members) for members in split_into_buckets(parameters[::-1])]
        self.bucket_indices = {
            parameter: index for index, bucket in enumerate(self.buckets) for parameter in bucket.parameters
        }
        self.next_bucket: int | None = None  # It is None unless buckets are sent during a backward pass.
        self.waiting_for: list[set[nn.Parameter]] = []  # Each bucket's parameters that have no gradient yet.
        # The last bucket has no hooks: it carries the loss's flag, so `finish` sends it.
        self.hooks = [
            parameter.register_post_accumulate_grad_hook(self.on_gradient)
            for bucket in self.buckets[:-1]
            for parameter in bucket.parameters
        ]

    def send_during_backward(self) -> None:
        """Until `finish`, all-reduce each bucket during backward, as soon as its gradients are ready."""
        self.waiting_for = [set(bucket.parameters) for bucket in self.buckets]
        self.next_bucket = 0

    def on_gradient(self, parameter: Any) -> None:
        """Mark the gradient of `parameter` as ready, and start the all-reduce of each complete bucket.

        This is a post-accumulate-grad hook. All ranks must send the buckets in the same order, so a complete
        bucket waits for the buckets before it.
        """
        if self.next_bucket is None:
            return
        if self.bucket_indices[parameter] < self.next_bucket:
            raise InputError(
                "a parameter got its gradient in two parts, after the first had gone to the other processes; "
                "pass use_reentrant=False to torch.utils.checkpoint"
            )
        self.waiting_for[self.bucket_indices[parameter]].discard(parameter)
        while not self.waiting_for[self.next_bucket]:
            self.buckets[self.next_bucket].send()
            self.next_bucket += 1

    def finish(self, loss: Tensor | float) -> Tensor:
        """Send the remaining buckets, and wait until every parameter has its summed gradient.

        Return a scalar that is NaN if any rank's `loss` is NaN or infinite, and 0 otherwise. From it, all
        ranks reach the same decision on skipping the update.
        """
        self.next_bucket = None
        flag = self.buckets[-1].loss_flag
        flag.zero_().add_(loss * 0)  # The product is 0 for a finite loss, and NaN for any other.
        for bucket in self.buckets:
            if bucket.work is None:
                bucket.send()
        for bucket in self.buckets:
            bucket.receive(self.sparse_parameters)
        return flag[0].real.clone()

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self.hooks:
            hook.remove()


def split_into_buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Yield the parameters in lists of about BUCKET_BYTES, each of one dtype and one device."""
    open_buckets: dict[Any, list[nn.Parameter]] = {}
    byte_counts: dict[Any, int] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        open_buckets.setdefault(kind, []).append(parameter)
        byte_counts[kind] = byte_counts.get(kind, 0) + parameter.nbytes
        if byte_counts[kind] >= BUCKET_BYTES:
            del byte_counts[kind]
            yield open_buckets.pop(kind)
    yield from open_buckets.values()
