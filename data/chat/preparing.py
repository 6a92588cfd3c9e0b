"""Reading, templating and tokenizing all the rows of a source, into a few flat arrays."""

import hashlib
import json
import logging
import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from concern.errors import InputError, raise_together
from data.chat.corpus import Corpus, Fate, Tokens, are_in_span
from data.chat.examples import Example, PlainText, parse_conversation, parse_preference
from data.chat.reading import PlacedRow, Rows
from data.chat.template import ChatTemplate, Passage
from data.chat.tokenizing import tokenize

log = logging.getLogger("labrig")

CHUNK_ROWS = 256  # This many rows are tokenized in one call, which uses all cores.
PROGRESS_SECONDS = 5


class WrittenRow(NamedTuple):
    """A row as text. `sides` has the passages of its one example, or of the chosen and the rejected one."""

    place: str
    examples: tuple[Example, ...]
    sides: list[list[Passage]]

    def key(self) -> bytes:
        """Return a hash of the row's content, which depends on neither its format nor the tokenizer."""
        content = json.dumps([example.content() for example in self.examples], sort_keys=True, default=str)
        return hashlib.blake2b(content.encode(), digest_size=8).digest()


@dataclass
class Preparer:
    """Turns rows into a Corpus. See `Conversations` for the arguments."""

    tokenizer: Any
    has_pairs: bool
    max_length: int
    uses_template: bool
    template_args: Mapping[str, Any]

    def prepare(self, rows: Rows) -> Corpus:
        """Return the corpus of these rows, or raise an InputError that lists the bad ones."""
        ids, is_learnt, sides, keys = bytearray(), bytearray(), bytearray(), bytearray()
        token_starts, sequence_starts = array("q", [0]), array("q", [0])
        fate_counts, first_places = [0] * len(Fate), [""] * len(Fate)
        row_count = 0
        for row, tokenized_sides in self.tokenize(self.write(rows)):
            row_count += 1
            own_fate, kept_sides = self.fit(row, tokenized_sides)
            omissions = [passage.omissions for side in row.sides for passage in side if kept_sides]
            for fate in {own_fate}.union(*omissions):
                fate_counts[fate] += 1
                first_places[fate] = first_places[fate] or row.place.removeprefix(rows.name)
            for side, sequences in enumerate(kept_sides):
                for tokens in sequences:
                    ids += tokens.ids.data
                    is_learnt += tokens.is_learnt.data
                    token_starts.append(len(is_learnt))
                    sides.append(side)
            if kept_sides:
                sequence_starts.append(len(sides))
                keys += row.key()
        return Corpus(
            ids=np.frombuffer(ids, np.int32),
            is_learnt=np.frombuffer(is_learnt, bool),
            token_starts=np.array(token_starts),
            sides=np.frombuffer(sides, np.uint8),
            sequence_starts=np.array(sequence_starts),
            keys=np.frombuffer(keys, np.uint64),
            row_count=np.array(row_count),
            fate_counts=np.array(fate_counts),
            first_places=np.array(first_places),
        )

    def tokenize(self, rows: Iterator[WrittenRow]) -> Iterator[tuple[WrittenRow, list[list[Tokens]]]]:
        """Yield each row with the tokens of each passage on each of its sides."""
        while chunk := list(islice(rows, CHUNK_ROWS)):
            passages = [passage for row in chunk for side in row.sides for passage in side]
            tokenized = tokenize(self.tokenizer, passages)
            for row in chunk:
                yield row, [list(islice(tokenized, len(side))) for side in row.sides]

    def write(self, rows: Rows) -> Iterator[WrittenRow]:
        """Yield each row as the template writes it. After the last, an InputError lists any bad ones."""
        template = ChatTemplate(self.tokenizer, self.template_args, self.max_length, self.has_pairs)
        problems = []
        for place, fields in showing_progress(rows):
            try:
                examples = self.parse(fields)
                sides = [template.passages(example) for example in examples]
                for side in sides:
                    for passage in side:
                        # This finds a lone surrogate, on which the tokenizer would fail and name no row.
                        passage.text.encode()
            except InputError as error:
                problems.append(f"{place}: {error}")
            except UnicodeEncodeError as error:
                half = error.object[error.start]
                problems.append(f"{place}: a text has {half!a}, which is half of a character; remove it")
            else:
                if not problems:
                    yield WrittenRow(place, examples, sides)
        count = "a bad row" if len(problems) == 1 else f"{len(problems):,} bad rows"
        raise_together(f"{rows.name} has {count}:", problems)

    def parse(self, fields: Any) -> tuple[Example, ...]:
        """Return a row's one example, or its chosen and its rejected one."""
        if self.has_pairs:
            return parse_preference(fields, self.uses_template)
        return (parse_conversation(fields, self.uses_template),)

    def is_in_span(self, fields: Any, span: tuple[float, float]) -> bool:
        """Return whether a dataset with this `span` takes a row."""
        key = WrittenRow("", self.parse(fields), []).key()
        return bool(are_in_span(np.frombuffer(key, np.uint64), span)[0])

    def fit(self, row: WrittenRow, sides: list[list[Tokens]]) -> tuple[Fate, list[list[Tokens]]]:
        """Return a row's fate, and the sequences that each of its sides has within `max_length`."""
        if not all(any(tokens.is_learnt.any() for tokens in side) for side in sides):
            return Fate.NO_ANSWER, []
        is_long = any(len(tokens.ids) > self.max_length for side in sides for tokens in side)
        is_running_text = isinstance(row.examples[0], PlainText) and not row.examples[0].prompt
        if is_long and is_running_text and not self.has_pairs:
            return Fate.DIVIDED, [list(sides[0][0].windows(self.max_length))]
        if is_long:
            sides = [[cut for each in side if len((cut := each.cut(self.max_length)).ids)] for side in sides]
        if not all(sides):
            return Fate.TOO_LONG, []
        if self.has_pairs and are_alike(*sides):
            return (Fate.TOO_LONG if is_long else Fate.ALIKE), []
        if is_long:
            return Fate.CUT, sides
        return (Fate.SEVERAL if any(len(side) > 1 for side in sides) else Fate.WHOLE), sides


def are_alike(chosen: list[Tokens], rejected: list[Tokens]) -> bool:
    return [tokens.ids.tobytes() for tokens in chosen] == [tokens.ids.tobytes() for tokens in rejected]


def showing_progress(rows: Rows) -> Iterator[PlacedRow]:
    """Yield the rows, with a progress bar in a terminal and a line every few seconds elsewhere."""
    label = f"preparing {rows.name}"
    next_line = time.monotonic() + PROGRESS_SECONDS
    with tqdm(desc=label, unit="row", leave=False, dynamic_ncols=True, delay=1, disable=None) as bar:
        for done, row in enumerate(rows):
            bar.total = rows.count
            bar.update()
            if bar.disable and time.monotonic() >= next_line:
                next_line = time.monotonic() + PROGRESS_SECONDS
                log.info(f"{label}: {done:,}{f' of {rows.count:,}' if rows.count else ''} rows")
            yield row
