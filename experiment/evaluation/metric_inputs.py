"""Finding a batch's target, and giving it and the output the form that torchmetrics expects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError

TARGET_KEYS = ("labels", "label", "target")
UNLABELLED = -100  # torch's and transformers' mark for a position that has no target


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
        "pair or a dict with `labels`, `label` or `target`, or write a measurer with `validate_measure`"
    )


def hub_model_in(model: nn.Module) -> Any:
    """The transformers model, if it is the model itself or what the builder wrapped."""
    candidates = (model, getattr(model, "module", None))
    return next((one for one in candidates if hasattr(one, "can_generate") and hasattr(one, "config")), None)


def predicts_next_token(hub_model: Any) -> bool:
    return hub_model.can_generate() and not getattr(hub_model.config, "is_encoder_decoder", False)


def has_classes_last(output: Any, target: Any) -> bool:
    """As a sequence's logits have: samples × tokens × classes."""
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    return are_tensors and output.ndim >= 3 and output.shape[:-1] == target.shape


def fitted(metric: nn.Module, output: Any, target: Any, from_hub: bool) -> tuple[Any, Any]:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return output, target
    if output.dtype in (torch.float16, torch.bfloat16):  # a sum in these would lose most of its digits
        output = output.float()
    parts = [vars(part) for part in metric.modules()]  # a wrapper keeps its metric inside
    classes = next((part["num_classes"] for part in parts if part.get("num_classes")), None)
    if classes and has_classes_last(output, target) and output.shape[-1] == classes:
        if from_hub or (len(output), *output.shape[2:]) != target.shape:  # else they may be second already
            output = output.movedim(-1, 1)
    elif target.ndim == 1 and output.shape == (len(target), 1):
        output = output.squeeze(1)
    ignores_nothing = any(part.get("ignore_index", UNLABELLED) is None for part in parts)
    if ignores_nothing and target.dtype == torch.int64 and (target == UNLABELLED).any():
        raise InputError(
            f"the targets hold {UNLABELLED}, which {type(metric).__name__} would take for a class; "
            f"give it `ignore_index: {UNLABELLED}`"
        )
    return output, target
