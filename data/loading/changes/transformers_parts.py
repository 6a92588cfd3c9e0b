"""What counts as a change in a Hugging Face tokenizer or collator. Those libraries are never imported here.

A tokenizer modifies itself when called. It caches the warnings that it gave, the words that it split, and the
padding and truncation of its last call. None of those changes a later result, so none counts as a change.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from concern.attributes import PathAndValue
from concern.code_origin import is_library_instance
from data.loading.changes.parts import ITEM_COST, Part

TOKEN_COST = 5 * ITEM_COST
SETTINGS_BYTE_COST = 10


def is_transformers_tokenizer(value: Any) -> bool:
    return is_library_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase")


def is_rust_tokenizer(value: Any) -> bool:
    """Return whether the value is a `tokenizers.Tokenizer`. Each fast tokenizer of transformers holds one."""
    return is_library_instance(value, "tokenizers", "Tokenizer")


def is_seq2seq_collator(value: Any) -> bool:
    """Return whether the value is transformers' `DataCollatorForSeq2Seq`, with its original `__call__`.

    That is the only collator of transformers that holds a model, and it does not use the model's weights, so
    training them is not a change to the data. An overridden `__call__` might use the model in any way.
    """
    collator = getattr(sys.modules.get("transformers.data.data_collator"), "DataCollatorForSeq2Seq", None)
    if collator is None or not isinstance(value, collator):
        return False
    return type(value).__call__ is collator.__call__


def without_exempt(holder: Any, children: Iterable[PathAndValue]) -> Iterable[PathAndValue]:
    """Filter `children`, the `(path, value)` attributes of `holder`, down to those to check for changes.

    Two kinds are dropped. A tokenizer's dicts and lists include caches that change on every call, so
    `tokenizer_parts` checks the tokenizer instead. A seq2seq collator's model is trained, but the collator
    only uses it to shift labels, which needs no weights.
    """
    if is_transformers_tokenizer(holder):
        return ((path, value) for path, value in children if not isinstance(value, dict | list))
    if is_seq2seq_collator(holder):
        return ((path, value) for path, value in children if not isinstance(value, nn.Module))
    return children


def tokenizer_parts(path: str, tokenizer: Any) -> Iterator[Part]:
    """Yield the Parts that detect changes in a transformers tokenizer's settings and vocabulary.

    The tokenizer's dicts mix caches with the vocabulary, so the vocabulary is read through public methods. A
    fast tokenizer keeps its vocabulary in a Rust tokenizer, which `rust_tokenizer_parts` covers. `path` names
    the tokenizer in messages.
    """
    if not getattr(tokenizer, "is_fast", False):
        vocabulary = f"{path}.get_vocab()"
        # `len` may store the size on the tokenizer, so it is called before the settings are read.
        cost = len(tokenizer) * TOKEN_COST
        yield Part(vocabulary, "values", tokenizer, lambda: dict(tokenizer.get_vocab()), cost)
        yield Part(vocabulary, "items", tokenizer, lambda: [len(tokenizer)])
    yield Part(path, "attributes", tokenizer, partial(tokenizer_settings, tokenizer))


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Return a tokenizer's attributes and special tokens by name, so that changes can be detected.

    Lists are converted to tuples, because the comparison checks lists by identity but tuples by value, and
    some tokenizers rebuild equal lists on every call.
    """
    settings = vars(tokenizer) | tokenizer.special_tokens_map
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def rust_tokenizer_parts(path: str, tokenizer: Any) -> Iterator[Part]:
    """Yield the Parts that detect changed stages of a `tokenizers.Tokenizer`, and added tokens.

    One check for tokens is cheap enough for each batch: it looks up the first unused id, which a new token
    would get. The other lists the ids of all added tokens, of which there may be thousands. `path` names the
    tokenizer in messages.
    """
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        read = partial(stage_settings, tokenizer, stage)
        yield Part(f"{path}.{stage}", "values", tokenizer, read, len(read()) * SETTINGS_BYTE_COST)
    added_ids = list(tokenizer.get_added_tokens_decoder())
    free_id = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added_ids, default=-1) + 1)
    path = f"{path}.get_vocab()"
    yield Part(path, "items", tokenizer, lambda: [tokenizer.id_to_token(free_id)])
    cost = len(added_ids) * TOKEN_COST
    yield Part(path, "items", tokenizer, lambda: sorted(tokenizer.get_added_tokens_decoder()), cost)


def stage_settings(tokenizer: Any, name: str) -> bytes:
    """Return the settings of one stage of a `tokenizers.Tokenizer`, such as its normalizer, as JSON."""
    stage = getattr(tokenizer, name)
    try:
        return b"" if stage is None else stage.__getstate__()
    except Exception:  # The library has no narrower error for a stage that is written in Python.
        return b"custom"
