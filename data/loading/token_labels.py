"""Keeping the labels that samples have for their tokens, which transformers' collators drop or cannot pad."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from concern.code_origin import is_library_instance
from concern.roles import Collator
from data.loading.end_tokens import NO_TARGET, keeping_end_tokens

COLLATOR_MODULE = "transformers.data.data_collator"


@dataclass
class TokenLabelCollator:
    """A wrapper that pads the tokens' labels for a collator of transformers, which pads only the texts.

    If the collator makes labels itself, as for a language model, it keeps only those that the samples do not
    ignore.

    Args:
        collator: The collator of transformers.
        collate: The function that makes the batch, which is the collator or a wrapper of it.
    """

    collator: Any
    collate: Collator

    def __call__(self, samples: list[Any], /) -> Any:
        """Collate the samples. Their `labels` get special care only if there is one for each token."""
        rows = [token_labels(sample) for sample in samples]
        if any(row is None for row in rows):
            return self.collate(samples)
        if type(self.collator).__module__ == COLLATOR_MODULE:  # A subclass may read the labels.
            batch = self.collate([without_labels(sample) for sample in samples])
        else:
            batch = self.collate(samples)
        if (labels := self.padded(rows, batch)) is None:
            return batch
        if "labels" not in batch:
            batch["labels"] = labels
        elif isinstance(batch["labels"], Tensor) and batch["labels"].shape == labels.shape:
            batch["labels"][labels == NO_TARGET] = NO_TARGET
        return batch

    def padded(self, rows: list[Any], batch: Any) -> Tensor | None:
        """Return the `rows` of labels, padded as the collated batch's tokens are.

        Return None if they do not fit the batch, as when a subclass of the collator packs or cuts the texts.
        """
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not (isinstance(ids, Tensor) and ids.ndim == 2 and len(ids) == len(rows)):
            return None
        if max(map(len, rows)) > ids.shape[1]:
            return None
        labels = torch.full(ids.shape, NO_TARGET)
        for padded_row, row in zip(labels, rows, strict=True):
            start = ids.shape[1] - len(row) if self.collator.tokenizer.padding_side == "left" else 0
            padded_row[start : start + len(row)] = row
        return labels


def token_labels(sample: Any) -> Tensor | None:
    """Return the sample's `labels` if they are an integer for each of its tokens, and otherwise None."""
    if not (isinstance(sample, Mapping) and "input_ids" in sample and sample.get("labels") is not None):
        return None
    try:
        labels = torch.as_tensor(sample["labels"])
    except (TypeError, ValueError):  # The labels may be texts, or lists of unequal lengths.
        return None
    is_per_token = labels.shape == torch.as_tensor(sample["input_ids"]).shape and labels.ndim == 1
    return labels if is_per_token and not labels.is_floating_point() else None


def without_labels(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sample.items() if key != "labels"}


def keeping_labels(collator: Collator) -> Collator:
    """Return the collator, wrapped if it is one of transformers that would lose labels or end tokens."""
    library_collator: Any = collator
    is_for_language = is_library_instance(collator, COLLATOR_MODULE, "DataCollatorForLanguageModeling")
    is_for_padding = is_library_instance(collator, COLLATOR_MODULE, "DataCollatorWithPadding")
    if is_for_padding and type(collator).__module__ != COLLATOR_MODULE:
        return collator  # A subclass makes its labels as it sees fit.
    if (is_for_language or is_for_padding) and library_collator.return_tensors == "pt":
        return TokenLabelCollator(collator, keeping_end_tokens(collator))
    return collator
