"""Mapping a dataset's samples back to the rows of its file, when some rows were left out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from data.combined import JoinedDataset

SkippedRow = tuple[int, str]  # This is a row's place in its file, from 0, and why the row was left out.

ATTRIBUTE = "labrig_origin"


@dataclass(frozen=True, eq=False)
class RowOrigin:
    """The untokenized rows from which a Hugging Face dataset was made.

    Args:
        source: The dataset of those rows.
        kept_rows: For each sample, the index of its row in `source`. It is None for a stream.
        find_skipped: Yields the rows that were left out, in order.
        classes: The names of the classes, in the order of their numbers, if they were given.
        missing_end_token: The tokenizer's end token, if the whole texts may lack it and the user has not
            said whether that is meant.
    """

    source: Any
    kept_rows: np.ndarray | None
    find_skipped: Callable[[], Iterator[SkippedRow]]
    classes: tuple[str, ...]
    missing_end_token: int | None = None

    def attach_to(self, dataset: Any) -> None:
        """Store this record of the untokenized rows on the tokenized `dataset`, for `origin_of` to find."""
        setattr(dataset, ATTRIBUTE, self)

    def __deepcopy__(self, memo: Any) -> Self:
        """Return this object uncopied, since Hugging Face deep-copies a dataset at each change of format."""
        return self


def origin_of(dataset: Any) -> RowOrigin | None:
    """Return the record of the untokenized rows of a dataset that `tokenize_rows` made, or else None."""
    origin = getattr(dataset, "__dict__", {}).get(ATTRIBUTE)
    # The result of `filter` is a copy of the dataset with all its attributes, but with other rows.
    if origin and origin.kept_rows is not None and len(origin.kept_rows) != len(dataset):
        return None
    return origin


def skipped_rows(dataset: Any) -> Iterator[SkippedRow]:
    """Yield `(row index, reason)` for each row of a dataset's file that was left out, in order.

    In a concatenation of datasets, the row indices continue from one file to the next.
    """
    if origin := origin_of(dataset):
        yield from origin.find_skipped()
    elif isinstance(dataset, JoinedDataset):
        start = 0
        for inner in dataset.datasets:
            rows = list(skipped_rows(inner))
            yield from ((start + place, reason) for place, reason in rows)
            start += len(inner) + len(rows)
    elif isinstance(reasons := getattr(dataset, "left_out_rows", None), dict):
        yield from sorted(reasons.items())
