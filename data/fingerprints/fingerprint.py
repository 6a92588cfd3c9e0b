"""The fingerprint of one dataset, and the fingerprints of its parts and of several datasets together."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from data.fingerprints.keys import Keys, key_of, key_of_set, scramble

MAX_KEYED_SAMPLES = 5_000_000  # A longer dataset has no key for each sample.


@dataclass(frozen=True, kw_only=True, eq=False)
class Fingerprint:
    """What a dataset contains, as hashes.

    Args:
        samples: The number of samples, or None for a stream.
        rows: A key for each sample with its label, or None if the data cannot be divided by sample.
        inputs: A key for each sample without its label, by which the sample is recognised in other datasets.
            It is 0 for a sample that was not looked at, and the whole is None if none was.
        input_kinds: What `inputs` were made from, such as "files". Different kinds never match.
        rest: The key of all the data that `rows` does not cover.
        files: The key of each file's content, by the file's absolute path.
        file_limit: The most bytes that were read of one file.
        is_known: Whether anything could be learnt of the data.
        is_partial: Whether only a part of the data was read.
    """

    samples: int | None
    rows: Keys | None = None
    inputs: Keys | None = None
    input_kinds: frozenset[str] = frozenset()
    rest: int = 0
    files: dict[str, int] = field(default_factory=dict)
    file_limit: int | None = None
    is_known: bool = True
    is_partial: bool = False

    @cached_property
    def digest(self) -> str | None:
        """A hash of the whole data, or None if the data is unknown.

        The order of the samples does not count, since a copied folder may be listed in another order.
        """
        if not self.is_known:
            return None
        rows = None if self.rows is None else key_of_set(self.rows)
        return hashlib.sha256(repr((self.samples, rows, self.rest)).encode()).hexdigest()[:32]

    @property
    def has_all_inputs(self) -> bool:
        """Whether every sample can be recognised."""
        return self.inputs is not None and bool(self.inputs.all())

    def record(self) -> dict[str, Any]:
        """Return the values that run.json has for this dataset."""
        record: dict[str, Any] = {"digest": self.digest, "samples": self.samples}
        if self.files:
            record["files"] = len(self.files)
        if self.is_partial:
            record["partial"] = True
        return record

    def select(self, indices: Sequence[int] | np.ndarray) -> "Fingerprint":
        """Return the fingerprint of the dataset that has only the samples at these indices."""
        indices = np.asarray(indices, np.int64)
        return replace(
            self,
            samples=len(indices),
            rows=scramble(indices) if self.rows is None else self.rows[indices],
            inputs=None if self.inputs is None else self.inputs[indices],
        )


def concatenate(parts: Sequence[Fingerprint]) -> Fingerprint:
    """Return the fingerprint of several datasets, one after another."""
    lengths = [part.samples for part in parts if part.samples is not None]
    samples = sum(lengths) if len(lengths) == len(parts) else None
    whole = Fingerprint(
        samples=samples,
        rest=key_of([part.digest for part in parts]),
        files={path: key for part in parts for path, key in part.files.items()},
        file_limit=min((part.file_limit for part in parts if part.file_limit), default=None),
        is_known=all(part.is_known for part in parts),
        is_partial=any(part.is_partial for part in parts),
    )
    if samples is None or not 0 < samples <= MAX_KEYED_SAMPLES:
        return whole
    rows, inputs = [], []
    for part, length in zip(parts, lengths, strict=True):
        rows.append(scramble(np.arange(length)) if part.rows is None else part.rows)
        inputs.append(np.zeros(length, np.uint64) if part.inputs is None else part.inputs)
    return replace(
        whole,
        rows=np.concatenate(rows),
        inputs=np.concatenate(inputs),
        input_kinds=frozenset().union(*(part.input_kinds for part in parts)),
        rest=key_of([part.rest for part in parts]),
    )
