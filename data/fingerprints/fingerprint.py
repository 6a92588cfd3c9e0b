"""The fingerprint of a dataset, and how to derive that of a subset or a concatenation."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from data.fingerprints.keys import Keys, key_of, key_of_set, scramble

MAX_KEYED_SAMPLES = 5_000_000  # A longer dataset gets no per-sample hashes.


@dataclass(frozen=True, kw_only=True, eq=False)
class Fingerprint:
    """Hashes of a dataset's data, which show whether it has changed or shares samples with another dataset.

    Args:
        samples: The number of samples, or None for a stream.
        rows: A hash of each sample with its label, or None if the data cannot be divided by sample.
        inputs: A hash of each sample without its label, by which the sample is recognised in other datasets.
            An entry is 0 for a sample that was not hashed, and `inputs` is None if no sample was.
        input_kinds: What was hashed for `inputs`: "files", "values" in memory, or loaded "samples". Hashes of
            different kinds never match.
        rest: One hash of all the data that `rows` does not cover.
        files: The hash of each data file, by the file's absolute path.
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
        """Whether every sample has a hash in `inputs`, by which it can be recognised in another dataset."""
        return self.inputs is not None and bool(self.inputs.all())

    def record(self) -> dict[str, Any]:
        """Return the summary of this fingerprint that is stored in run.json."""
        record: dict[str, Any] = {"digest": self.digest, "samples": self.samples}
        if self.files:
            record["files"] = len(self.files)
        if self.is_partial:
            record["partial"] = True
        return record

    def select(self, indices: Sequence[int] | np.ndarray) -> "Fingerprint":
        """Return the fingerprint of a subset of this dataset, which has the samples at these indices."""
        indices = np.asarray(indices, np.int64)
        return replace(
            self,
            samples=len(indices),
            rows=scramble(indices) if self.rows is None else self.rows[indices],
            inputs=None if self.inputs is None else self.inputs[indices],
        )


def concatenate(parts: Sequence[Fingerprint]) -> Fingerprint:
    """Return the fingerprint of a concatenation of datasets, given the fingerprint of each in `parts`."""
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
