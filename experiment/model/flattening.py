"""Noticing that a model cannot tell apart the texts that transformers' flattening collator joins."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.tensors import to_device
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from experiment.model.padding import config_with_padding
from structure.joined import users_module

TEXT_LENGTH = 4
ADVICE = "pad the texts instead, with a collator such as transformers.DataCollatorForSeq2Seq"


def flattening_collators(loaders: Iterable[Any]) -> list[Any]:
    """Return the loaders' collators that join a batch's texts into one row."""
    return [
        loader.collect_fn
        for loader in loaders
        if is_library_instance(
            loader.collect_fn, "transformers.data.data_collator", "DataCollatorWithFlattening"
        )
    ]


def require_separate_texts(collator: Any, passes: DryPasses) -> None:
    """Raise InputError if a text's outputs change when `collator` flattens it into one row with others.

    Only some models keep their attention inside each text, and not all number their positions from 0.
    """
    batch = passes.rows.batch
    if not (isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor)):
        return
    padding_token = getattr(config_with_padding(passes.model), "pad_token_id", None)
    tokens = [token for token in ids.unique().tolist() if token != padding_token] * TEXT_LENGTH
    first, second = {"input_ids": tokens[:TEXT_LENGTH]}, {"input_ids": tokens[-TEXT_LENGTH:][::-1]}
    try:
        joined, alone = collator([first, second]), collator([second])
    except Exception:  # A subclass may need more than the tokens.
        return
    name = type(users_module(passes.model)).__name__
    if has_other_outputs(joined, alone, passes):
        raise InputError(
            f"{type(collator).__name__} joins a batch's texts into one row, but in a dry run {name} did not "
            f"keep them apart: one text changed the outputs for the next; {ADVICE}"
        )
    if has_other_outputs(alone, {"input_ids": torch.tensor([second["input_ids"]])}, passes):
        raise InputError(
            f"{type(collator).__name__} numbers a text's positions otherwise than {name} does, which changed "
            f"the outputs in a dry run; set the collator's `position_ids_start`, or {ADVICE}"
        )


def has_other_outputs(batch: Any, other_batch: Any, passes: DryPasses) -> bool:
    """Return whether the logits of the last text in two one-row batches differ by more than rounding.

    The result is False if the model fails on the batches, or gives no logits for each token.
    """
    from structure.noiseless import Noiseless  # Most runs start without it.

    for has_autocast in (False, True):  # Single precision shows more, but flash attention refuses it.
        try:
            with passes.running(False, has_autocast), torch.no_grad(), Noiseless() as noiseless:
                logits, other_logits = (
                    passes.call(to_device(inputs, passes.device), training=False)[0, -TEXT_LENGTH:, :]
                    for inputs in (batch, other_batch)
                )
        except (Exception, Communicates):
            continue
        # A GPU may multiply single-precision matrices with the digits of half precision.
        epsilon = max(noiseless.epsilon, 0 if passes.device.type == "cpu" else torch.finfo(torch.half).eps)
        return bool((logits - other_logits).float().norm() > 2 * epsilon**0.5 * other_logits.float().norm())
    return False
