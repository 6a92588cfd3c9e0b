"""What counts as a change in a Hugging Face tokenizer or collator. Those libraries are never imported here.

A tokenizer takes notes on its own calls: the warnings that it gave, the words that it has split, and the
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


def is_transformers_tokenizer(value: Any) -> bool:
    return is_library_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase")


def is_rust_tokenizer(value: Any) -> bool:
    """Return whether the value is a `tokenizers.Tokenizer`. Each fast tokenizer of transformers holds one."""
    return is_library_instance(value, "tokenizers", "Tokenizer")


def is_seq2seq_collator(value: Any) -> bool:
    """Return whether the value collates with the code of transformers' `DataCollatorForSeq2Seq`.

    Only that collator takes a model. A subclass with a `__call__` of its own may use the model in any way.
    """
    collator = getattr(sys.modules.get("transformers.data.data_collator"), "DataCollatorForSeq2Seq", None)
    if collator is None or not isinstance(value, collator):
        return False
    return type(value).__call__ is collator.__call__


def without_exempt(holder: Any, held: Iterable[PathAndValue]) -> Iterable[PathAndValue]:
    """Return the objects that `holder` holds, less those whose contents may change without effect.

    Those are the dicts and lists of a tokenizer, for which `tokenizer_parts` stands in, and the model of a
    collator, which only asks the model to shift the labels and so uses none of its weights.
    """
    if is_transformers_tokenizer(holder):
        return ((path, value) for path, value in held if not isinstance(value, dict | list))
    if is_seq2seq_collator(holder):
        return ((path, value) for path, value in held if not isinstance(value, nn.Module))
    return held


def tokenizer_parts(path: str, tokenizer: Any) -> Iterator[Part]:
    """Yield the parts for a tokenizer of transformers: its settings, special tokens and vocabulary.

    A tokenizer keeps both its notes and its vocabulary in dicts, so the vocabulary is read through the
    public methods. That of a fast tokenizer lies in its Rust tokenizer, which has parts of its own.
    """
    if not getattr(tokenizer, "is_fast", False):
        vocabulary = f"{path}.get_vocab()"
        # `len` may store the size on the tokenizer, so it is called before the settings are read.
        cost = len(tokenizer) * TOKEN_COST
        yield Part(vocabulary, "values", tokenizer, lambda: dict(tokenizer.get_vocab()), cost)
        yield Part(vocabulary, "items", tokenizer, lambda: [len(tokenizer)])
    yield Part(path, "attributes", tokenizer, partial(tokenizer_settings, tokenizer))


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Return a tokenizer's attributes and special tokens by name, with tuples in place of lists.

    Tuples are compared by their items, and some tokenizers make equal lists anew in each call.
    """
    settings = vars(tokenizer) | tokenizer.special_tokens_map
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def rust_tokenizer_parts(path: str, tokenizer: Any) -> Iterator[Part]:
    """Yield the parts that notice when tokens are added to a `tokenizers.Tokenizer`.

    Thousands of added tokens are too many to compare before each batch. But a token that is new to the
    vocabulary takes the first free id, which is quick to look up.
    """
    added_ids = list(tokenizer.get_added_tokens_decoder())
    free_id = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added_ids, default=-1) + 1)
    path = f"{path}.get_vocab()"
    yield Part(path, "items", tokenizer, lambda: [tokenizer.id_to_token(free_id)])
    cost = len(added_ids) * TOKEN_COST
    yield Part(path, "items", tokenizer, lambda: sorted(tokenizer.get_added_tokens_decoder()), cost)
