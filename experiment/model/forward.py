"""Calling a model, and reading what it returns."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.feeds import Batch
from experiment.run.metrics import ROW_KEYS, metric_name

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

LossCount = Callable[[Any], Any]  # from a batch to the number of items that its loss is a mean over


def count_of(batch: Batch, count: LossCount | None) -> float:
    """The batch's weight among others: its `count`, or else the number of its samples."""
    # It is counted on the CPU, so that the host need not wait for a GPU to know the number.
    given = count(to_device(batch.content, CPU)) if count and batch.samples else None
    if given is None:
        return len(batch.samples)
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise InputError(f"`loss_count` must return one number, at least 0, not {given!r:.60}")


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, HALF_TYPES[precision]) if precision in HALF_TYPES else nullcontext()


def scalar(value: Any) -> Any:
    """A mean in at least single precision, still on its device."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.dtype not in (torch.float32, torch.float64):
        value = value.float()
    return value.mean() if value.ndim else value


def read_loss(result: Any) -> tuple[Tensor, dict[str, Any]]:
    """The total loss, and the detached values to log: `loss`, its terms and the model's own metrics."""
    loss, metrics = result, None
    if isinstance(result, (tuple, list)) and len(result) in (2, 3):
        loss = result[0]
        metrics = result[2] if len(result) == 3 else None
    if isinstance(loss, Tensor) and metrics is None:
        loss = scalar(loss)
        return loss, {"loss": loss.detach()}
    total, terms = None, {}
    if isinstance(loss, Tensor):
        total = scalar(loss)
    elif isinstance(loss, Mapping):
        terms = {name: scalar(term) for name, term in loss.items()}
        total = sum(terms.values())
    if not isinstance(total, Tensor) or not (metrics is None or isinstance(metrics, Mapping)):
        raise InputError(
            "in training, the model's forward must return (loss, pred) or (loss, pred, metrics), where the "
            f"loss is a tensor or a dict of them and metrics is a dict; it returned {outline(result)}"
        )
    values = {"loss": total.detach()}
    for name, value in [*terms.items(), *(metrics or {}).items()]:
        values[metric_name(name, {*ROW_KEYS, "lr", *values})] = detached(scalar(value))
    return total, values


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def outline(result: Any) -> str:
    if isinstance(result, tuple | list):
        return "(" + ", ".join(type(item).__name__ for item in result) + ")"
    return type(result).__name__


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
