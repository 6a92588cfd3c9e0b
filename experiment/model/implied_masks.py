"""Finding the padding masks that a model of transformers may be given as all ones when a batch has none.

A decoder that gets no mask checks whether several texts are packed into a row, which waits for the GPU. A
mask of ones avoids that. But some models make a missing mask from their padding token, so a dry run tests
whether the ones change the result.
"""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from concern.tensors import is_identical, tensors_in
from experiment.distributed.collectives import Communicates, WithoutCollectives
from experiment.model.dry_passes import DryPasses
from experiment.model.unset_tensors import is_pretrained_model
from structure.attention_masks import MASKED_ARGUMENTS, masks_without_waits, with_implied_masks
from structure.keywords import Keywords, without_adapters


def is_called_with_keywords(model: nn.Module) -> bool:
    """Return whether the model passes its batches straight to a model of transformers, or to its adapter."""
    return isinstance(model, Keywords) and is_pretrained_model(without_adapters(model.module))


def find_implied_masks(passes: DryPasses) -> None:
    """Set the model's `implied_masks` to the missing masks that change nothing if they are given as ones."""
    model: Any = passes.model
    base: Any = without_adapters(model.module)
    padding_token = getattr(base.config.get_text_config(), "pad_token_id", None)
    parameters = inspect.signature(base.forward).parameters
    with suppress(Exception, Communicates):  # A real failure will recur in the step.
        keywords = model.keywords(passes.rows.small_batch(range(2)))
        for name, sources in MASKED_ARGUMENTS.items():
            source = next((source for source in sources if is_token_matrix(keywords.get(source))), None)
            if name not in parameters or keywords.get(name) is not None or source is None:
                continue
            tokens = keywords[source].clone()
            if padding_token is not None:
                tokens[0, : tokens.shape[1] // 3] = tokens[-1, -tokens.shape[1] // 3 :] = padding_token
            if has_same_results(passes, keywords | {source: tokens}, {name: source}):
                model.implied_masks[name] = source


def is_token_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.dtype == torch.long


def has_same_results(passes: DryPasses, keywords: dict[str, Any], implied_masks: dict[str, str]) -> bool:
    """Return whether the model gives the same loss and logits, bit for bit, with and without these masks."""
    model: Any = passes.model
    results = []
    for arguments in (dict(keywords), with_implied_masks(keywords, implied_masks)):
        with passes.running(only_leaves=False), masks_without_waits(), WithoutCollectives():
            results.append(tensors_in(model.loss_and_logits(arguments)))
    return bool(results[0]) and all(is_identical(*pair) for pair in zip(*results, strict=True))
