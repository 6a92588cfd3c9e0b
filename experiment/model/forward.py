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
from experiment.model.observers import stop_observers
from experiment.run.metrics import ROW_KEYS, metric_name
from structure.batch_counts import Count, Sum

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

LossCount = Callable[[Any], Any]  # from a batch to the number of items that its loss is a mean over


def count_of(batch: Batch, count: LossCount | Sum | None) -> float:
    """Return the number of items, such as tokens, that a batch's loss averages over.

    Batches are weighted by this number. It is what `count` returns for the batch, or the number of samples if
    `count` is no function or its result is None.
    """
    if not (callable(count) and batch.samples):
        return len(batch.samples)
    # Counting on the CPU avoids a GPU sync. A Count also works on a batch that is on the device already.
    items = count(batch.content if isinstance(count, Count) else to_device(batch.content, CPU))
    if items is None:
        return len(batch.samples)
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 <= float(items) < math.inf:
            return float(items)
    raise InputError(f"`loss_count` must return one number, at least 0, not {items!r:.60}")


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Return the autocast context for a half `precision`, or a context that does nothing for any other."""
    return torch.autocast(device.type, HALF_TYPES[precision]) if precision in HALF_TYPES else nullcontext()


def mean_as_scalar(value: Any) -> Any:
    """Return a tensor's mean, on its device and in at least single precision, or a number as a float."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.dtype not in (torch.float32, torch.float64):
        value = value.float()
    return value.mean() if value.ndim else value


def read_loss(result: Any) -> tuple[Tensor, dict[str, Any]]:
    """Split what a model's `forward` returned in training into the scalar loss and the values to log.

    `result` is a loss, `(loss, pred)` or `(loss, pred, metrics)`. The loss is a tensor, or a dict of terms
    that are summed. The values to log are detached: `loss`, each term, and the model's metrics.
    """
    loss, metrics = result, None
    if isinstance(result, (tuple, list)) and len(result) in (2, 3):
        loss = result[0]
        metrics = result[2] if len(result) == 3 else None
    if isinstance(loss, Tensor) and metrics is None:
        loss = mean_as_scalar(loss)
        return loss, {"loss": loss.detach()}
    total, terms = None, {}
    if isinstance(loss, Tensor):
        total = mean_as_scalar(loss)
    elif isinstance(loss, Mapping):
        terms = {name: mean_as_scalar(term) for name, term in loss.items()}
        total = sum(terms.values())
    if not isinstance(total, Tensor) or not (metrics is None or isinstance(metrics, Mapping)):
        raise InputError(
            "in training, the model's forward must return (loss, pred) or (loss, pred, metrics), where the "
            f"loss is a tensor or a dict of them and metrics is a dict; it returned {describe_types(result)}"
        )
    values = {"loss": total.detach()}
    for name, value in [*terms.items(), *(metrics or {}).items()]:
        values[metric_name(name, {*ROW_KEYS, "lr", *values})] = detached(mean_as_scalar(value))
    return total, values


def loss_terms(result: Any) -> dict[str, float]:
    """Return `loss` and each of its terms, without the metrics, from what `forward` returned in training."""
    _, values = read_loss(result[0] if isinstance(result, tuple | list) else result)
    return {name: float(value) for name, value in values.items()}


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def describe_types(result: Any) -> str:
    """Return the type of a value, or the types of its items if it is a tuple or a list, for a message."""
    if isinstance(result, tuple | list):
        return "(" + ", ".join(type(item).__name__ for item in result) + ")"
    return type(result).__name__


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the block in eval mode and without gradients, and then give each module its earlier mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    quantizers = stop_observers(model)
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for quantizer in quantizers:
            quantizer.enable_observer()
