"""Keeping a text's end token among its labels when transformers' collator also pads with that token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from concern.code_origin import is_library_instance
from concern.roles import Collator

NO_TARGET = -100  # This is the label that transformers' losses ignore.


@dataclass
class EndTokenCollator:
    """A wrapper of `DataCollatorForLanguageModeling` that keeps the labels of padding tokens inside a text.

    That collator ignores every label that equals the padding token. If the tokenizer pads with its end token,
    as GPT-2's and Llama's usually do, the model would never learn to stop.
    """

    collator: Any

    def __call__(self, samples: list[Any], /) -> Any:
        """Collate the samples, and ignore only the labels of the padding."""
        batch = self.collator(samples)
        if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
            return batch
        ids = batch.get("input_ids")
        if not (isinstance(ids, Tensor) and ids.shape == labels.shape and len(ids) == len(samples)):
            return batch  # A subclass may pack or shift the rows.
        first_sample = samples[0] if isinstance(samples[0], Mapping) else {}
        tokenizer = self.collator.tokenizer
        has_mask = "attention_mask" in first_sample and "attention_mask" in batch
        if has_mask or tokenizer.pad_token_id == tokenizer.eos_token_id:
            is_text = batch["attention_mask"].bool() if has_mask else self.unpadded(samples, ids)
            is_restored = is_text & (ids == tokenizer.pad_token_id)
            # A row without a mask may be padded already, and a subclass may ignore a prompt on purpose. In
            # both cases an end token counts only if it follows a token that is learnt.
            if not (has_mask and type(self.collator).__module__.startswith("transformers.")):
                is_restored[:, 0] = False
                is_restored[:, 1:] &= labels[:, :-1] != NO_TARGET
            labels[is_restored] = ids[is_restored]
        return batch

    def unpadded(self, samples: list[Any], ids: Tensor) -> Tensor:
        """Return a mask of the positions of the collated `ids` that the samples fill."""
        lengths = [len(sample["input_ids"] if isinstance(sample, Mapping) else sample) for sample in samples]
        mask = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
        return mask.flip(1) if self.collator.tokenizer.padding_side == "left" else mask


def keeping_end_tokens(collator: Collator) -> Collator:
    """Return the collator, wrapped if it is transformers' collator for a causal language model."""
    library_collator: Any = collator
    is_for_language = is_library_instance(
        collator, "transformers.data.data_collator", "DataCollatorForLanguageModeling"
    )
    return EndTokenCollator(collator) if is_for_language and not library_collator.mlm else collator
