"""Noticing that a model of transformers finds the end of a text by another padding token than the data's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from concern.code_origin import is_library_instance
from concern.errors import InputError
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from structure.keywords import Keywords, without_adapters


class Padding(NamedTuple):
    """How the texts of a batch are brought to one length."""

    token: int
    side: str


def config_with_padding(model: nn.Module) -> Any:
    """Return the configuration of a model of transformers that has a `pad_token_id`, or else None."""
    base: Any = without_adapters(model.module) if isinstance(model, Keywords) else None
    if not is_library_instance(base, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    config = base.config.get_text_config()
    return config if hasattr(config, "pad_token_id") else None


def require_known_padding(loaders: Iterable[Any], passes: DryPasses) -> None:
    """Raise InputError if the model misreads padded texts because its `pad_token_id` is not their padding.

    A decoder that classifies takes its answer from the last token that is not its configuration's padding
    token, whatever the attention mask says.
    """
    model: Any = passes.model
    config = config_with_padding(model)
    own_token = config.pad_token_id
    names = [model.inputs.get(name, name) for name in ("input_ids", "attention_mask")]
    for padding in sorted({*paddings_of(loaders), *padding_in(passes.rows.batch, names)}):
        if padding.token == own_token:
            continue
        mask = torch.ones(2, 3, dtype=torch.long, device=passes.device)
        mask[0, 0 if padding.side == "left" else -1] = 0
        word = min({0, 1, 2} - {own_token, padding.token})
        batch = dict(zip(names, (torch.where(mask.bool(), word, padding.token), mask), strict=True))
        logits = answers_for(batch, passes)
        config.pad_token_id = padding.token
        try:
            right_logits = answers_for(batch, passes)
        finally:
            config.pad_token_id = own_token
        if right_logits is not None and (
            logits is None or not torch.allclose(logits, right_logits, rtol=0.02, atol=1e-5)
        ):
            raise InputError(
                f"{model.base_name} finds the end of a text by its `pad_token_id`, which is "
                f"{'not set' if own_token is None else own_token}, but the texts are padded with the token "
                f"{padding.token}; give `pad_token_id: {padding.token}` where the model is loaded"
            )


def paddings_of(loaders: Iterable[Any]) -> Iterator[Padding]:
    """Yield the padding of each loader that collates several texts with a tokenizer."""
    for loader in loaders:
        tokenizer: Any = getattr(loader.collect_fn, "tokenizer", None)
        if (
            is_library_instance(tokenizer, "transformers", "PreTrainedTokenizerBase")
            and tokenizer.pad_token_id is not None
            and (loader.batch_sampler or loader.batch_size > 1)
        ):
            yield Padding(tokenizer.pad_token_id, tokenizer.padding_side)


def padding_in(batch: Any, names: list[str]) -> Iterator[Padding]:
    """Yield the padding at either end of a batch. `names` are the keys of its tokens and of their mask."""
    ids, mask = map(batch.get, names) if isinstance(batch, Mapping) else (None, None)
    if isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.ndim == 2 and ids.shape == mask.shape:
        for side, column in (("left", 0), ("right", -1)):
            for token in ids[mask[:, column] == 0, column][:1].tolist():
                yield Padding(token, side)


def answers_for(batch: dict[str, Tensor], passes: DryPasses) -> Tensor | None:
    """Return the model's one row of logits for each text, or None if it fails or gives something else."""
    try:
        with passes.running(only_leaves=False), torch.no_grad():
            logits = passes.call(batch, training=False)
    except (Exception, Communicates):  # The model may need other inputs.
        return None
    return logits if isinstance(logits, Tensor) and logits.ndim == 2 else None
