"""Noticing that chat data has tokens which the model lacks, or which it could never learn to write."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from data.dataset_interface import has_added_tokens
from data.loading.contents import all_datasets_in
from experiment.model.dry_passes import DryPasses
from experiment.model.random_weights import COMPARED_COLUMNS, NEAR_MEAN
from experiment.model.weights import first_few
from structure.keywords import without_adapters


def require_usable_tokens(loaders: Iterable[Any], declared: Collection[int], passes: DryPasses) -> None:
    """Raise InputError if the model has no row for a token of the data, or a learnt token's row is of no use.

    The message gives the builder's `new_tokens` that would mend it, including those that are `declared`.
    """
    model: Any = passes.model
    base: Any = without_adapters(model.module)
    size, head = base.config.get_text_config().vocab_size, base.get_output_embeddings()
    head = head.token_adapter.get_base_layer() if hasattr(head, "token_adapter") else head
    is_frozen = (
        type(head) is nn.Linear and type(head.weight) is nn.Parameter and not head.weight.requires_grad
    )
    datasets = [dataset for loader in loaders for dataset in all_datasets_in(loader.dataset)]
    uses = {use for dataset in datasets if has_added_tokens(dataset) for use in dataset.added_tokens()}
    tokens = {
        token: text
        for token, text, is_learnt in sorted(uses)
        if token not in declared
        and (token >= size or (is_learnt and is_frozen and is_untrained(head.weight, token)))
    }
    if tokens:
        ids = ",".join(map(str, sorted({*tokens, *declared})))
        raise InputError(
            f"the data has {first_few(list(tokens.values()))}, for which the model has no trained embedding; "
            f"add 'structure.builder.new_tokens=[{ids}]' to train one for each"
        )


@torch.no_grad()
def is_untrained(weight: Tensor, token: int) -> bool:
    """Return whether a token's row of the head is nearly the mean row, or nearly another token's.

    The first is so after `resize_token_embeddings`, and the second for tokens that pretraining only reserved.
    Whatever the head's input is, such a token cannot become the one likely token.
    """
    rows = weight[:, :COMPARED_COLUMNS].float()
    from_mean = (rows - rows.mean(0)).norm(dim=1)
    nearness = NEAR_MEAN * from_mean.mean()
    return bool(from_mean[token] < nearness or ((rows - rows[token]).norm(dim=1) < nearness).sum() > 1)
