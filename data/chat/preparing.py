"""Reading, templating and tokenizing all the rows of a source, into a few flat arrays."""

import hashlib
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
from data.chat.examples import Example, PlainText, parse_conversation, parse_preference
from data.chat.reading import PlacedRow, Rows
from data.chat.template import ChatTemplate, Passage
from data.chat.tokenizing import Tokens, tokenize

log = logging.getLogger("labrig")

CHUNK_ROWS = 256  # This many rows are tokenized in one call, which uses all cores.
PROGRESS_SECONDS = 5

# These are what may become of a row, other than being learnt whole from one sequence.
WHOLE, SEVERAL, DIVIDED, CUT, TOO_LONG, NO_ANSWER, ALIKE = range(7)
LEFT_OUT = {
    TOO_LONG: "nothing to learn within `max_length`",
    NO_ANSWER: "no answer to learn",
    ALIKE: "the same answer as chosen and as rejected",
}


class Corpus(NamedTuple):
    """The tokenized rows of a source. Each row has any number of sequences, which the model reads one by one.

    Args:
        ids: The tokens of all sequences.
        is_learnt: Whether each token is learnt.
        token_starts: Where each sequence starts in `ids`, and last where all end.
        sides: For each sequence, 1 if it belongs to a rejected answer, and otherwise 0.
        sequence_starts: The number of each row's first sequence, and last the number of sequences.
        fates: What became of each row, such as WHOLE or CUT.
        keys: A hash of each row's content, whatever the tokenizer is.
        first_places: For each fate, the place of the first row that had it, without the source's name.
    """

    ids: np.ndarray
    is_learnt: np.ndarray
    token_starts: np.ndarray
    sides: np.ndarray
    sequence_starts: np.ndarray
    fates: np.ndarray
    keys: np.ndarray
    first_places: np.ndarray

    def sequence(self, number: int) -> Tokens:
        start, end = self.token_starts[number : number + 2]
        return Tokens(self.ids[start:end], self.is_learnt[start:end])


class WrittenRow(NamedTuple):
    """A row as text. `sides` has the passages of its one example, or of the chosen and the rejected one."""

    place: str
    examples: tuple[Example, ...]
    sides: list[list[Passage]]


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
        ids, is_learnt, sides, fates, keys = bytearray(), bytearray(), bytearray(), bytearray(), bytearray()
        token_starts, sequence_starts = array("q", [0]), array("q", [0])
        first_places = [""] * (ALIKE + 1)
        written_rows = self.write(rows)
        while chunk := list(islice(written_rows, CHUNK_ROWS)):
            tokenized = tokenize(
                self.tokenizer, [each for row in chunk for side in row.sides for each in side]
            )
            for row in chunk:
                fate, kept_sides = self.fit(row, [list(islice(tokenized, len(side))) for side in row.sides])
                for side, sequences in enumerate(kept_sides):
                    for tokens in sequences:
                        ids += tokens.ids.data
                        is_learnt += tokens.is_learnt.data
                        token_starts.append(len(is_learnt))
                        sides.append(side)
                sequence_starts.append(len(sides))
                fates.append(fate)
                keys += hashlib.blake2b(repr(row.examples).encode(), digest_size=8).digest()
                first_places[fate] = first_places[fate] or row.place.removeprefix(rows.name)
        return Corpus(
            ids=np.frombuffer(ids, np.int32),
            is_learnt=np.frombuffer(is_learnt, bool),
            token_starts=np.array(token_starts),
            sides=np.frombuffer(sides, np.uint8),
            sequence_starts=np.array(sequence_starts),
            fates=np.frombuffer(fates, np.uint8),
            keys=np.frombuffer(keys, np.int64),
            first_places=np.array(first_places),
        )

    def write(self, rows: Rows) -> Iterator[WrittenRow]:
        """Yield each row as text. All rows are read before an InputError lists those that are bad."""
        template = ChatTemplate(self.tokenizer, self.template_args, self.max_length, self.has_pairs)
        problems = []
        for place, fields in showing_progress(rows):
            try:
                examples = self.parse(fields)
                sides = [template.passages(example) for example in examples]
                for side in sides:
                    for passage in side:
                        passage.text.encode()  # The tokenizer would fail on half a character, for no row.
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

    def fit(self, row: WrittenRow, sides: list[list[Tokens]]) -> tuple[int, list[list[Tokens]]]:
        """Return a row's fate, and the sequences that each of its sides has within `max_length`."""
        if not all(any(tokens.is_learnt.any() for tokens in side) for side in sides):
            return NO_ANSWER, []
        is_long = any(len(tokens.ids) > self.max_length for side in sides for tokens in side)
        is_running_text = isinstance(row.examples[0], PlainText) and not row.examples[0].prompt
        if is_long and is_running_text and not self.has_pairs:
            return DIVIDED, [list(sides[0][0].windows(self.max_length))]
        if is_long:
            sides = [[cut for each in side if len((cut := each.cut(self.max_length)).ids)] for side in sides]
        if not all(sides):
            return TOO_LONG, []
        if self.has_pairs and are_alike(*sides):
            return (TOO_LONG if is_long else ALIKE), []
        if is_long or any(side[-1].is_cut for side in row.sides):
            return CUT, sides
        return (SEVERAL if any(len(side) > 1 for side in sides) else WHOLE), sides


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
