"""BatchNorm over the batches of all processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from concern.errors import InputError

BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronise_batch_norms(model: nn.Module) -> None:
    """Make each BatchNorm layer of `model` take its statistics over the batches of all processes.

    The layers are changed in place, so that each keeps its name, its parameters and its mode.
    torch's convert_sync_batchnorm makes layers that run only on a GPU, and drops what a subclass adds.
    """
    for name, module in model.named_modules():
        if type(module) in (*BATCH_NORM_CLASSES, nn.SyncBatchNorm):
            module.__class__ = AnyDeviceSyncBatchNorm
            vars(module).setdefault("process_group", None)
        elif isinstance(module, BATCH_NORM_CLASSES):
            raise InputError(
                f"`train.sync_batch_norm`: {name} is a {type(module).__name__}, whose own behaviour would be "
                "lost; use torch's BatchNorm there, or leave the option out"
            )


class AllReduceSum(torch.autograd.Function):
    """A sum of a tensor over all processes, through which gradients flow back."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        """Return the sum of `values` over all processes."""
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        """Return the sum of `gradient` over all processes, since each of them used the total."""
        return AllReduceSum.apply(gradient.contiguous())


class AnyDeviceSyncBatchNorm(nn.SyncBatchNorm):
    """A SyncBatchNorm that also trains on a CPU. On a GPU it runs torch's own code."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input` (N, C, ...). In training, the statistics cover the batches of all ranks."""
        if not (self.training and input.is_cpu):
            return super().forward(input)
        # `planes` has the shape (N, C, L), with all spatial dimensions flattened into L.
        planes = input.reshape(*input.shape[:2], -1).to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = (statistic.double() for statistic in torch.var_mean(planes, (0, 2), correction=0))
        local_count = len(planes) * planes.shape[2]
        # One all-reduce gives each channel's count, sum and sum of squares, each of shape (C,).
        count, total, squares = AllReduceSum.apply(
            local_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        )
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        self.update_running_statistics(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach())
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        result = torch.addcmul(shift.to(planes.dtype)[:, None], planes, scale.to(planes.dtype)[:, None])
        return result.reshape(input.shape).to(input.dtype)

    def update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        """Move the running mean and variance towards those of a batch, as torch's BatchNorm does."""
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
        self.running_var.lerp_(variance.to(self.running_var.dtype), rate)
