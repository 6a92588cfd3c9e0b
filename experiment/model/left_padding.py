"""Noticing that padding on the left moves a text's positions in a model of transformers.

GPT-2, BERT and others number the positions from the start of the row, whatever the attention mask says. A
text's outputs then depend on the longest text of its batch.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from concern.errors import InputError
from experiment.distributed.collectives import Communicates, WithoutCollectives
from experiment.model.dry_passes import DryPasses
from experiment.model.padding import config_with_padding, paddings_of

MAX_ROUNDING_ERROR = 0.05  # This is a fraction of the embeddings' norm.


def pads_left(loaders: Iterable[Any]) -> bool:
    """Return whether a loader pads its texts on the left, to a length that differs from batch to batch."""
    varying = [loader for loader in loaders if getattr(loader.collect_fn, "padding", None) != "max_length"]
    return any(padding.side == "left" for padding in paddings_of(varying))


def require_harmless_left_padding(passes: DryPasses) -> None:
    """Raise InputError if its padding changes how the model embeds the batch's shortest text.

    The logits would tell less surely, since in half precision rounding alone moves them a lot.
    """
    model: Any = passes.model
    if not isinstance(passes.rows.batch, Mapping):
        return
    keywords = model.keywords(passes.rows.batch, needs_labels=False)
    ids, mask = keywords.get("input_ids"), keywords.get("attention_mask")
    if "position_ids" in keywords or not (isinstance(ids, Tensor) and isinstance(mask, Tensor)):
        return
    if ids.ndim != 2 or ids.shape != mask.shape or mask[:, 0].all():
        return
    row = mask.sum(1).argmin()
    text = ids[row][mask[row].bool()]
    try:
        alone, padded = (embeddings_of(text, count, passes) for count in (0, ids.shape[1] - len(text)))
    except (Exception, Communicates):  # The model may need other inputs, or give no hidden states.
        return
    if (padded - alone).norm() > MAX_ROUNDING_ERROR * alone.norm():
        raise InputError(
            f"padding on the left moves a text's positions in {model.base_name}, so its outputs would "
            "depend on the other texts of its batch; give the tokenizer `padding_side: right`"
        )


def embeddings_of(text: Tensor, padding_count: int, passes: DryPasses) -> Tensor:
    """Return the first hidden state of a text's tokens, when that many padding tokens come before them."""
    model: Any = passes.model
    ids = pad(text, (padding_count, 0), value=config_with_padding(model).pad_token_id or 0)
    mask = pad(torch.ones_like(text), (padding_count, 0))
    with passes.running(only_leaves=False), torch.no_grad(), WithoutCollectives():
        output = model.module(input_ids=ids[None], attention_mask=mask[None], output_hidden_states=True)
    return output.hidden_states[0][0, -len(text) :].float()
