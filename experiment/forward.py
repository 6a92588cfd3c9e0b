"""Calling a model, and reading what it returns."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError
from experiment.run_folder import ROW_KEYS

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, HALF_TYPES[precision]) if precision in HALF_TYPES else nullcontext()


def own_name(name: object, taken: set[str] = ROW_KEYS) -> str:
    """A user's name for a value, kept apart from the keys that labrig puts in the same row."""
    return f"{name}_" if name in taken else str(name)


def scalar(value: Any) -> Any:
    """A mean in at least single precision, still on its device."""
    if not isinstance(value, Tensor):
        return float(value)
    value = value if value.dtype in (torch.float32, torch.float64) else value.float()
    return value.mean() if value.ndim else value


def read_loss(result: Any) -> tuple[Tensor, dict[str, Any]]:
    """The total loss, and the detached values to log: `loss`, its terms and the model's own metrics."""
    loss = result[0] if type(result) is tuple and len(result) == 2 else result
    if type(loss) is Tensor and loss.dtype is torch.float32 and not loss.ndim:  # the usual case, in short
        return loss, {"loss": loss.detach()}
    metrics: Any = {}
    if isinstance(result, tuple | list) and len(result) in (2, 3):
        loss, metrics = result[0], result[2] if len(result) == 3 and result[2] is not None else {}
    terms = {name: scalar(term) for name, term in loss.items()} if isinstance(loss, Mapping) else {}
    total = sum(terms.values()) if terms else scalar(loss) if isinstance(loss, Tensor) else None
    if not isinstance(total, Tensor) or not isinstance(metrics, Mapping):
        raise InputError(
            "in training, the model's forward must return (loss, pred) or (loss, pred, metrics), where the "
            f"loss is a tensor or a dict of them and metrics is a dict; it returned {outline(result)}"
        )
    values = {"loss": total.detach()}
    for name, value in (*terms.items(), *((name, scalar(value)) for name, value in metrics.items())):
        values[own_name(name, {*ROW_KEYS, "lr", *values})] = (
            value.detach() if isinstance(value, Tensor) else value
        )
    return total, values


def outline(result: Any) -> str:
    if isinstance(result, tuple | list):
        return "(" + ", ".join(type(item).__name__ for item in result) + ")"
    return type(result).__name__
