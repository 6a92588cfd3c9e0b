"""BatchNorm over the batches of all processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from concern.errors import InputError

PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronise_batch_norms(model: nn.Module) -> None:
    """In place, so that each layer keeps its name, its parameters and its mode.

    torch's convert_sync_batchnorm makes layers that run only on a GPU, and drops what a subclass adds.
    """
    for name, module in model.named_modules():
        if type(module) in (*PLAIN, nn.SyncBatchNorm):
            module.__class__ = SharedBatchNorm
            vars(module).setdefault("process_group", None)
        elif isinstance(module, PLAIN):
            raise InputError(
                f"`train.sync_batch_norm`: {name} is a {type(module).__name__}, whose own behaviour would be "
                "lost; use torch's BatchNorm there, or leave the option out"
            )


class AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return AllReduceSum.apply(gradient.contiguous())


class SharedBatchNorm(nn.SyncBatchNorm):
    """torch's SyncBatchNorm, which needs a GPU, and the same for the CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        planes = input.reshape(*input.shape[:2], -1).to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = (one.double() for one in torch.var_mean(planes, (0, 2), correction=0))
        own_count = len(planes) * planes.shape[2]
        count, total, squares = AllReduceSum.apply(
            own_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        )
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        self.track(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach())
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        result = torch.addcmul(shift.to(planes.dtype)[:, None], planes, scale.to(planes.dtype)[:, None])
        return result.reshape(input.shape).to(input.dtype)

    def track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
        self.running_var.lerp_(variance.to(self.running_var.dtype), rate)
