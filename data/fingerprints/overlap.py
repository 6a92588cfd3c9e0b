"""Counting the samples of a validation or test set that are also in the training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from data.fingerprints.fingerprint import Fingerprint
from data.fingerprints.keys import are_among


@dataclass(frozen=True)
class Overlap:
    """How many samples of a validation or test set are also in the training data.

    Args:
        count: The number of shared samples that were found, or None if they cannot be counted.
        samples: The length of the validation or test set, or None for an iterable dataset.
        is_exact: Whether all the samples of both datasets were compared. Otherwise there may be more.
    """

    count: int | None
    samples: int | None
    is_exact: bool = False

    def record(self) -> dict[str, Any]:
        """Return the summary of this overlap with the training data that is stored in run.json."""
        return {"count": self.count, "exact": self.is_exact}

    def __str__(self) -> str:
        """Describe a validation or test set's overlap with the training data, for a message."""
        if self.count is None:
            if self.is_exact:
                return "it is the same stream as the training data"
            return "whether its samples are in the training data is unknown"
        sentence = f"{self.count:,} of its {self.samples:,} samples {'is' if self.count == 1 else 'are'}"
        if self.is_exact:
            return f"{sentence} in the training data"
        return f"at least {sentence} in the training data; only some were compared"


def count_overlap(training: Fingerprint, scored: Fingerprint) -> Overlap:
    """Count the samples of a validation or test set, `scored`, that are in `training`, ignoring labels."""
    if scored is training:
        return Overlap(scored.samples, scored.samples, is_exact=True)
    if (
        training.inputs is not None
        and scored.inputs is not None
        and training.input_kinds & scored.input_kinds
    ):
        count = int(np.count_nonzero(are_among(scored.inputs, training.inputs) & (scored.inputs != 0)))
        # Large files have different hashes if different amounts of them were read.
        is_read_alike = training.file_limit == scored.file_limit or not (
            training.is_partial or scored.is_partial
        )
        is_exact = (
            is_read_alike
            and training.has_all_inputs
            and scored.has_all_inputs
            and len(training.input_kinds | scored.input_kinds) == 1
        )
        return Overlap(count, scored.samples, is_exact or count == scored.samples)
    return Overlap(None, scored.samples)
