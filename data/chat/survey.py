"""Saying what became of the rows of chat data, and showing a conversation as the model sees it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data.chat.corpus import Corpus, Fate, Tokens

OPENING, CLOSING = "⟦", "⟧"


@dataclass
class Survey:
    """The report on chat data for `labrig check --data`. A bad row stops the dataset from being built."""

    notes: list[str]
    errors: list[str] = field(default_factory=list)

    def summary(self) -> list[str]:
        return []


def describe_fates(corpus: Corpus, name: str, max_length: int) -> Iterator[tuple[int, str]]:
    """Yield a log level and a sentence for each thing that became of some rows of the source `name`."""
    limit = f"`max_length`, {max_length:,} tokens"
    outcomes = {
        Fate.SEVERAL: "learnt turn by turn, since the chat template rewrites earlier turns",
        Fate.DIVIDED: f"divided into windows of {limit}",
        Fate.CUT: f"cut to {limit}",
        Fate.NO_TOOLS: "learnt without the `tools`, which the chat template does not write",
        Fate.NO_REASONING: "learnt without the reasoning, which the chat template does not write",
        Fate.TOO_LONG: f"left out, with nothing to learn within {limit}",
        Fate.NO_ANSWER: "left out, with no answer to learn or a blank prompt",
        Fate.ALIKE: "left out, with the same answer as chosen and as rejected",
    }
    for fate, outcome in outcomes.items():
        if count := corpus.fate_counts[fate]:
            rows = f"{count:,} of {int(corpus.row_count):,} rows {'is' if count == 1 else 'are'}"
            level = logging.INFO if fate in (Fate.SEVERAL, Fate.DIVIDED) else logging.WARNING
            yield level, f"{rows} {outcome}; the first is {name}{corpus.first_places[fate]}"


def show_row(corpus: Corpus, tokenizer: Any, has_pairs: bool) -> Iterator[str]:
    """Yield the lines that show the first row which is learnt."""
    yield f"the first row as the model sees it, with the learnt tokens in {OPENING} {CLOSING}:"
    count = corpus.sequence_starts[1]
    for number in range(count):
        if has_pairs:
            yield "rejected:" if corpus.sides[number] else "chosen:"
        elif count > 1:
            yield f"sequence {number + 1} of {count}:"
        yield from (f"| {line}" for line in mark_learnt(corpus.sequence(number), tokenizer).split("\n"))


def mark_learnt(tokens: Tokens, tokenizer: Any) -> str:
    """Return the text of the tokens, special ones included, with each learnt part in brackets."""
    changes = np.flatnonzero(np.diff(tokens.is_learnt, prepend=False, append=False)).tolist()
    marked, shown = "", 0
    for number, end in enumerate(changes):
        # A part that is decoded alone may lose the space at its start.
        text = tokenizer.decode(tokens.ids[:end].tolist(), clean_up_tokenization_spaces=False)
        marked += text[shown:] + (CLOSING if number % 2 else OPENING)
        shown = len(text)
    return marked
