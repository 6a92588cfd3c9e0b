"""The ways to give a packed batch to a model, so that no token attends to another conversation."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from structure.chat.attention import making_masks, mask_for_conversations, mask_for_rows
from structure.label_use import NO_TARGET

Batch = Mapping[str, Any]


class ModelCall(NamedTuple):
    """One forward pass over some of a batch's conversations, and the outputs that are wanted from it.

    Args:
        masks: The context in which the model makes its attention masks.
        outputs: The indices of the wanted outputs, among all the tokens of this call.
        places: The index of each wanted output in the batch's `targets`, or None for all of them in order.
    """

    keywords: dict[str, Tensor]
    masks: AbstractContextManager[Any]
    outputs: Tensor
    places: Tensor | None = None


def needed_tokens(batch: Batch) -> Tensor:
    """Return a mask of the tokens that a learnt output depends on, which leaves out all padding."""
    positions = batch["position_ids"]
    conversations = (positions == 0).flatten().cumsum(0) - 1
    learnt = batch["learnt"].masked_fill(batch["targets"] == NO_TARGET, -1)
    last_learnt = torch.full_like(conversations, -1).scatter_reduce(0, conversations[learnt], learnt, "amax")
    indices = torch.arange(len(conversations), device=positions.device)
    return (indices <= last_learnt[conversations]).view_as(positions)


def as_rows(batch: Batch, attention: str | None) -> list[ModelCall]:
    """Return a call on the packed rows as they are. No value is read back from the device."""
    ids, positions = batch["input_ids"], batch["position_ids"]
    if attention is None:  # Flash attention goes by the positions, and does so only in a single row.
        keywords = {"input_ids": ids.reshape(1, -1), "position_ids": positions.reshape(1, -1)}
        return [ModelCall(keywords, nullcontext(), batch["learnt"])]
    # Given a padding mask, transformers does not read the positions. The routers' balancing loss uses it too.
    keywords = {"input_ids": ids, "position_ids": positions, "attention_mask": needed_tokens(batch)}
    return [ModelCall(keywords, making_masks(attention, mask_for_rows, positions), batch["learnt"])]


class Unpadded:
    """The tokens that a batch's learnt outputs depend on, as one sequence. This reads the batch's values."""

    def __init__(self, batch: Batch) -> None:
        is_needed = needed_tokens(batch).flatten()
        is_needed[0] = True  # A model cannot run on no tokens.
        self.ids = batch["input_ids"].flatten()[is_needed]
        self.positions = batch["position_ids"].flatten()[is_needed]
        self.conversations = (self.positions == 0).cumsum(0) - 1
        self.lengths: list[int] = self.conversations.bincount().tolist()
        self.places = (batch["targets"] != NO_TARGET).nonzero()[:, 0]
        self.outputs = (is_needed.cumsum(0) - 1)[batch["learnt"][self.places]]


def as_one_row(batch: Batch) -> list[ModelCall]:
    """Return a call on one row without padding, in which `sdpa` attends within each conversation in turn."""
    tokens = Unpadded(batch)
    ids = tokens.ids[None]
    keywords = {
        "input_ids": ids,
        "position_ids": tokens.positions[None],
        "attention_mask": torch.ones_like(ids),
    }
    masks = making_masks("sdpa", mask_for_conversations, tokens.lengths)
    return [ModelCall(keywords, masks, tokens.outputs, tokens.places)]


def as_own_rows(batch: Batch, is_one_call: bool) -> list[ModelCall]:
    """Return calls in which each conversation has a row of its own, which is right for any causal model.

    Unless `is_one_call`, each call has conversations of like length, so that under half of it is padding.
    """
    tokens = Unpadded(batch)
    conversations = tokens.ids.split(tokens.lengths)
    groups: dict[int, list[int]] = {}
    for index, length in enumerate(tokens.lengths):
        groups.setdefault(0 if is_one_call else length.bit_length(), []).append(index)
    owners, columns = tokens.conversations[tokens.outputs], tokens.positions[tokens.outputs]
    calls = []
    for indices in groups.values():
        ids = pad_sequence([conversations[index] for index in indices], batch_first=True)
        mask = pad_sequence([torch.ones_like(conversations[index]) for index in indices], batch_first=True)
        members = torch.tensor(indices, device=ids.device)
        is_wanted = torch.isin(owners, members)
        outputs = torch.searchsorted(members, owners[is_wanted]) * ids.shape[1] + columns[is_wanted]
        keywords = {"input_ids": ids, "attention_mask": mask}
        calls.append(ModelCall(keywords, nullcontext(), outputs, tokens.places[is_wanted]))
    return calls
