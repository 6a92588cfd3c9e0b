"""Noticing that a language model would be trained on texts that never end."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from concern.errors import UndeclaredError
from data.loading.contents import all_datasets_in
from data.loading.end_tokens import NO_TARGET
from data.row_origin import origin_of
from experiment.model.dry_passes import DryPasses
from structure.keywords import Keywords, without_adapters


def missing_end_tokens(loaders: Iterable[Any], model: Any) -> set[int]:
    """Return the end tokens that `tokenize_rows` leaves off the texts from which the model learns to write.

    A dataset whose `add_end_token` is set, either way, gives none.
    """
    base: Any = without_adapters(model.module) if isinstance(model, Keywords) else None
    can_generate = getattr(base, "can_generate", bool)()
    return {
        origin.missing_end_token
        for loader in loaders
        if can_generate or getattr(loader.collect_fn, "mlm", None) is False
        for origin in filter(None, map(origin_of, all_datasets_in(loader.dataset)))
        if origin.missing_end_token is not None
    }


def require_end_token(end_token: int, passes: DryPasses) -> None:
    """Raise UndeclaredError if the first batch has tokens to learn, and `end_token` is not among them.

    The texts themselves, or a collate function, may supply the token that the tokenizer does not add.
    """
    batch = passes.rows.batch
    labels = batch.get("labels", batch.get("input_ids")) if isinstance(batch, Mapping) else None
    if not (isinstance(labels, Tensor) and labels.ndim == 2) or (labels == NO_TARGET).all():
        return
    if not (labels[:, 1:] == end_token).any():  # Some tokenizers begin each text with that token.
        raise UndeclaredError(
            "the tokenizer adds no end token to the training texts, so the model would never learn to stop. "
            "Give `tokenize_rows` `add_end_token: true`, or `add_end_token: false` if the rows are not whole "
            "texts"
        )
