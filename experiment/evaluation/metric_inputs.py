"""Finding a batch's target, and giving it and the output the form that torchmetrics expects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from structure.joined import NO_TARGET
from structure.keywords import Keywords

TARGET_KEYS = ("labels", "label", "target")


def target_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        for key in TARGET_KEYS:
            if key in batch:
                return batch[key]
        found = f"has only the keys {', '.join(map(str, batch))}"
    elif isinstance(batch, list | tuple):
        if len(batch) == 2:
            return batch[1]
        found = f"has {len(batch)} parts"
    else:
        found = f"is of the type {type(batch).__name__}"
    raise InputError(
        f"a torchmetrics measurer needs a target, but the batch {found}. Make each sample an (input, target) "
        "pair or a dict with `labels`, `label` or `target` (for tokenize_rows, name that column as its "
        "`label`), or write a measurer with `validate_measure`"
    )


def output_and_target(model: nn.Module, batch: Any, output: Any) -> tuple[Any, Any]:
    """For a language model, each position's output is paired with the next token, as in its own loss."""
    if not isinstance(model, Keywords):
        return output, target_of(batch)
    keywords = model.keywords(batch)
    if "shift_labels" in keywords:
        return output, keywords["shift_labels"]
    target = keywords["labels"] if "labels" in keywords else target_of(batch)
    if model.shifts_labels() and isinstance(output, Tensor) and output.ndim >= 2 and target.ndim == 2:
        if output.shape[1] == target.shape[1]:  # else a representer has dropped the last position
            output = output[:, :-1].contiguous()
        target = target[:, 1:].contiguous()
    return output, target


def has_classes_last(output: Any, target: Any) -> bool:
    """As a sequence's logits have: samples × tokens × classes."""
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    return are_tensors and output.ndim >= 3 and output.shape[:-1] == target.shape


def fitted(metric: nn.Module, output: Any, target: Any, by_keywords: bool) -> tuple[Any, Any]:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return output, target
    if output.dtype in (torch.float16, torch.bfloat16):  # a sum in these would lose most of its digits
        output = output.float()
    parts = [vars(part) for part in metric.modules()]  # a wrapper keeps its metric inside
    classes = next((part["num_classes"] for part in parts if part.get("num_classes")), None)
    if classes and has_classes_last(output, target) and output.shape[-1] == classes:
        may_be_second = (len(output), *output.shape[2:]) == target.shape  # where torchmetrics wants them
        if not may_be_second or (by_keywords and output.ndim == 3):
            output = output.movedim(-1, 1)
    elif target.ndim == 1 and output.shape == (len(target), 1):
        output = output.squeeze(1)
    ignores_nothing = any(part.get("ignore_index", NO_TARGET) is None for part in parts)
    if ignores_nothing and target.dtype == torch.int64 and (target == NO_TARGET).any():
        raise InputError(
            f"the targets hold {NO_TARGET}, which {type(metric).__name__} would take for a class; "
            f"give it `ignore_index: {NO_TARGET}`"
        )
    return output, target
