"""The datasets of chat data, whose samples are rows packed with conversations."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from concern.config.bounds import Fraction
from concern.config.markers import Objection, Role
from concern.errors import InputError
from concern.roles import Stream
from data.chat.cache import prepare_cached
from data.chat.corpus import starts_of
from data.chat.packing import collate_sequences, pack, round_up
from data.chat.preparing import Preparer
from data.chat.reading import read_rows
from data.chat.survey import Survey, describe_fates, show_row
from data.files.encodings import Encoding

log = logging.getLogger("labrig")

Length = Annotated[int, Field(ge=2)]

RESERVED_VARIABLES = ("add_generation_prompt", "chat_template", "tokenize")
DEFAULT_MAX_LENGTH = 2048
DEFAULT_ROW_LENGTH = 1024
ROW_LENGTH_STEP = 64  # A GPU's kernels suit lengths that are multiples of this.


class Conversations:
    """Conversations in the tokenizer's chat template, of which the assistant's turns are learnt.

    A row of the source has `messages`, or `prompt` and `completion`, or plain `text`. A sample is one row of
    `row_length` tokens, which holds as many conversations as fit.

    Args:
        source: A JSON Lines, JSON, CSV or Parquet file, a dataset's folder or name on the hub, or a dataset.
        tokenizer: A tokenizer from transformers.
        max_length: A longer conversation is cut. By default it is 2048, or the tokenizer's limit if lower.
        row_length: The tokens in a packed row. By default it is 1024, or what the longest conversation needs.
        pack: Whether to pack. If not, a sample is one conversation, and a batch is padded to its longest.
        split: The split of a dataset that has several. By default it is `train`.
        span: The part of the rows to use, as a start and an end between 0 and 1. A row's place in that range
            is a hash of its content, so its copies go with it, and adding rows moves no other.
        template: Whether a prompt and its answer that are texts become a user's and an assistant's message.
            Otherwise, or if the tokenizer has no chat template, they are joined as they are.
        template_args: Variables for the chat template, such as `enable_thinking`.
        encoding: The file's encoding.
        min_rows: The default `row_length` is lowered to give about this many rows, as far as the longest
            conversation allows. A small file would otherwise fill one batch, and an epoch be one update.
    """

    tokenizer: Any
    has_pairs = False
    collate = staticmethod(collate_sequences)

    def __init__(
        self,
        source: str | Path | Annotated[Stream, Role("dataset")],
        tokenizer: Callable[..., Any],
        max_length: Length | None = None,
        row_length: Length | None = None,
        pack: bool = True,
        split: str | None = None,
        span: tuple[Fraction, Fraction] = (0, 1),
        template: bool = True,
        template_args: Mapping[str, Any] | None = None,
        encoding: Encoding = "utf-8",
        min_rows: PositiveInt = 1,
    ) -> None:
        """Prepare and pack the rows. Raise an InputError if any is bad, or if none has anything to learn."""
        self.source, self.split, self.encoding = source, split, encoding
        self.tokenizer = tokenizer
        self.template_args = dict(template_args or {})
        self.uses_template = template and bool(self.tokenizer.chat_template)
        self.max_length = max_length or min(DEFAULT_MAX_LENGTH, self.tokenizer.model_max_length)
        if pack and row_length and not max_length:
            self.max_length = min(self.max_length, max(2, row_length // (2 if self.has_pairs else 1)))
        self.pad_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0

        rows = read_rows(source, split, encoding)
        preparer = Preparer(
            tokenizer, self.has_pairs, self.max_length, self.uses_template, self.template_args
        )
        whole = prepare_cached(preparer, rows)
        remarks = list(describe_fates(whole, rows.name, self.max_length))
        if not len(whole.ids):
            reasons = "; ".join(sentence for _, sentence in remarks) or "it has no rows"
            raise InputError(f"{rows.name} has nothing to learn: {reasons}")
        self.corpus = whole.select(span)
        if not len(self.corpus.ids):
            raise InputError(
                f"none of the {len(whole.keys):,} rows of {rows.name} is in the `span`; widen it"
            )

        # An item is a group of sequences that must stay in one sample. It is all the sequences of a source
        # row, except that packed conversations have one item for each sequence. Sample i holds the items
        # `items[sample_starts[i] : sample_starts[i + 1]]`.
        self.item_starts = self.corpus.sequence_starts
        if pack and not self.has_pairs:
            self.item_starts = np.arange(len(self.corpus.sides) + 1)
        lengths = np.diff(self.corpus.token_starts[self.item_starts])
        self.row_length = choose_row_length(lengths, row_length, min_rows) if pack else 0
        self.items, self.sample_starts = group_items(lengths, self.row_length)
        self.packed_rows = len(self.corpus.keys) if pack else None

        log.info(f"{rows.name}: {self.describe()}")
        for level, sentence in remarks:
            log.log(level, sentence)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error for an empty `span`, and for a variable of the template that labrig sets."""
        start, end = arguments.get("span", (0, 1))
        if start >= end:
            yield Objection("span", "the span is empty", "give its start and then its end, such as [0.9, 1]")
        for key in arguments.get("template_args") or ():
            if key in RESERVED_VARIABLES:
                yield Objection("template_args", f"`{key}` is no variable that can be set here", "remove it")

    def __len__(self) -> int:
        return len(self.sample_starts) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return the `sequences` of one sample, with what `collate` needs to make a batch of them."""
        index = range(len(self))[index]
        items = self.items[self.sample_starts[index] : self.sample_starts[index + 1]]
        sequences, answers = [], []
        for pair, item in enumerate(items):
            for number in range(self.item_starts[item], self.item_starts[item + 1]):
                sequences.append(self.corpus.sequence(number))
                answers.append(2 * pair + int(self.corpus.sides[number]))
        sample = {"sequences": sequences, "row_length": self.row_length, "pad_id": self.pad_id}
        return sample | {"answers": answers} if self.has_pairs else sample

    def data_fingerprint(self) -> np.ndarray:
        """Return a hash of each row that is learnt, which identifies the data whatever the tokenizer is."""
        return self.corpus.keys

    def added_tokens(self) -> Iterator[tuple[int, str, bool]]:
        """Yield the id and the text of each added or special token in the rows, and whether it is learnt."""
        ids, is_learnt = self.corpus.ids, self.corpus.is_learnt
        added = self.tokenizer.added_tokens_decoder
        is_added = np.isin(ids, list(added))
        learnt = set(np.unique(ids[is_added & is_learnt]).tolist())
        for token in np.unique(ids[is_added]).tolist():
            yield token, str(added[token]), token in learnt

    def describe(self) -> str:
        """Return a line with the numbers of rows and tokens, and how well they are packed."""
        tokens, learnt = len(self.corpus.ids), np.count_nonzero(self.corpus.is_learnt)
        noun = ("pair" if self.has_pairs else "conversation") + ("" if len(self.corpus.keys) == 1 else "s")
        line = f"{len(self.corpus.keys):,} {noun} with {tokens:,} tokens, of which {learnt:,} are learnt"
        if not self.row_length:
            return line
        padding = 1 - tokens / (len(self) * self.row_length)
        return f"{line}, packed into {len(self):,} × {self.row_length:,} tokens with {padding:.1%} padding"

    def survey(self, dataset: Any) -> Survey:
        """Return the report of `labrig check --data`, which shows the first row as the model sees it."""
        return Survey(list(show_row(self.corpus, self.tokenizer, self.has_pairs)))


class Preferences(Conversations):
    """Pairs of a `chosen` and a `rejected` answer to a `prompt`, each a text or a list of messages.

    If a row has no `prompt`, the start that its answers share is the prompt. Both answers are in the same
    sample, each after its own copy of the prompt, and `max_length` holds for each. The arguments are those of
    `Conversations`.
    """

    has_pairs = True


def choose_row_length(lengths: np.ndarray, row_length: int | None, min_rows: int) -> int:
    """Return the length of a packed row for items of these lengths, given the user's `row_length`."""
    longest = int(lengths.max())
    if row_length is None:
        return round_up(
            max(longest, min(DEFAULT_ROW_LENGTH, int(lengths.sum()) // min_rows)), ROW_LENGTH_STEP
        )
    if longest > row_length:
        raise InputError(
            f"`row_length` is {row_length}, but a conversation or a pair needs {longest} tokens; "
            "raise it, or lower `max_length`"
        )
    return row_length


def group_items(lengths: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items in the order of their samples, and where each sample starts among them.

    With a `row_length` of 0, each item is a sample.
    """
    samples = pack(lengths, row_length) if row_length else np.arange(len(lengths))
    return np.argsort(samples, kind="stable"), starts_of(np.bincount(samples))
