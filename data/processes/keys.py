"""Dropping keys from a sample."""

from collections.abc import Sequence

from concern.errors import InputError, suggest
from concern.roles import Sample
from data.processes.uint8 import Uint8Process


class FilterKeys(Uint8Process):
    """Keep only some of a sample's keys.

    Args:
        required: The keys to keep.
        superfluous: The keys to drop.
    """

    alternatives = ("required", "superfluous")

    def __init__(self, required: Sequence[str] = (), superfluous: Sequence[str] = ()) -> None:
        """Store which of a sample's keys to keep (`required`) and which to drop (`superfluous`)."""
        self.required = required
        self.superfluous = superfluous

    def apply_uint8(self, sample: Sample) -> Sample:
        """Return a new sample with only the `required` keys, or without the `superfluous` ones.

        Raise an InputError if either list names a key that the sample lacks, which is likely a misspelling.
        """
        for key in (*self.required, *self.superfluous):
            if key not in sample:
                raise InputError(f"FilterKeys: the sample has no `{key}`; {suggest(key, sample)}")
        keys = self.required or list(sample)
        return {key: sample[key] for key in keys if key not in self.superfluous}
