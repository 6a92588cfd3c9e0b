"""Tokenizing passages, and marking the tokens that are learnt."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import numpy as np

from data.chat.corpus import Tokens
from data.chat.template import Passage


def tokenize(tokenizer: Any, passages: list[Passage]) -> Iterator[Tokens]:
    """Yield the tokens of each passage. A token is learnt if any of its characters is.

    Each text is tokenized whole, as a server does it, since its parts would give other tokens.
    """
    if not passages:
        return
    texts = [passage.text for passage in passages]
    batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    start_ids = find_start_ids(tokenizer)
    for number, (passage, ids) in enumerate(zip(passages, batch["input_ids"], strict=True)):
        lacks_start = passage.is_plain and ids[: len(start_ids)] != start_ids
        added_ids = start_ids if lacks_start else []
        offsets = batch.encodings[number].offsets if batch.encodings else None
        is_learnt = np.zeros(len(added_ids) + len(ids), bool)
        for start, end in passage.spans:
            if offsets is None:
                first, stop = (count_tokens(tokenizer, passage.text[:place], ids) for place in (start, end))
            else:
                first = bisect_right(offsets, start, key=itemgetter(1)) if start else 0
                stop = bisect_left(offsets, end, key=itemgetter(0)) if end < len(passage.text) else len(ids)
            is_learnt[len(added_ids) + first : len(added_ids) + stop] = True
        is_learnt[:1] = False
        yield Tokens(np.array(added_ids + ids, np.int32), is_learnt)


def find_start_ids(tokenizer: Any) -> list[int]:
    """Return the special tokens that the tokenizer puts before a text."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []


def count_tokens(tokenizer: Any, beginning: str, ids: list[int]) -> int:
    """Return how many of a text's tokens `ids` lie in its `beginning`, for a tokenizer without offsets."""
    own_ids = tokenizer.encode(beginning, add_special_tokens=False, verbose=False)
    return len(commonprefix([own_ids, ids]))  # noqa: RUF071
