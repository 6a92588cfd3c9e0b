"""Batches of samples that are about equally long, which need little padding."""

import math
from collections.abc import Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import numpy as np
from pydantic import PositiveInt

from concern.config.markers import Objection
from concern.errors import InputError, suggest
from concern.roles import Dataset
from data.dataset_interface import lengths_of, loads_batches
from data.loading.fetcher import reraise_with_note

# Samples are sorted within pools of this many batches. With more, batches would repeat from epoch to epoch.
POOLED_BATCHES = 50
READ_AT_ONCE = 256  # This many samples are loaded at a time to measure their lengths.


class LengthBatches:
    """A `batch_sampler` that puts samples of about the same length together.

    Every epoch has each sample once, and the same number of batches.

    Args:
        dataset: Each sample is read once for its length, unless the dataset has a list `lengths`.
        batch_size: The number of samples in a batch.
        max_tokens: Instead of `batch_size`, the most tokens in a batch, counting the padding.
        key: The dict key or tuple position at which a sample has its sequence, or that sequence's length.
        shuffle: Whether the batches come in a random order. By default it is on for training.
    """

    alternatives = ("batch_size", "max_tokens")

    def __init__(
        self,
        dataset: Dataset,
        batch_size: PositiveInt | None = None,
        max_tokens: PositiveInt | None = None,
        key: int | str = "input_ids",
        shuffle: bool = True,
    ) -> None:
        """Find the length of every sample, and decide at which offsets each epoch is cut into batches."""
        listed_lengths = lengths_of(dataset)
        self.lengths = np.array(
            list(read_lengths(dataset, key)) if listed_lengths is None else listed_lengths
        )
        if self.lengths.shape != (len(dataset),):
            raise InputError(
                f"the dataset's `lengths` must hold one number for each of its {len(dataset)} samples"
            )
        self.shuffle = shuffle
        if max_tokens:
            self.pool_size, self.starts = len(dataset), batch_starts_by_tokens(max_tokens, self.lengths)
        else:
            size = batch_size or 1
            self.pool_size, self.starts = size * POOLED_BATCHES, list(range(0, len(dataset), size))

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error if neither `batch_size` nor `max_tokens` is given."""
        if not (arguments.get("batch_size") or arguments.get("max_tokens")):
            yield Objection(None, "LengthBatches needs a size", "add `batch_size` or `max_tokens` to it")

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the indices of each batch of one epoch.

        The samples are divided into pools, and each pool is sorted by length and cut into batches. With
        `shuffle`, both the samples (before pooling) and the finished batches are shuffled.
        """
        size = len(self.lengths)
        order = np.random.permutation(size) if self.shuffle else np.arange(size)
        # Within each pool, the longest samples come first.
        order = order[np.lexsort((-self.lengths[order], np.arange(size) // self.pool_size))]
        batches = np.split(order, self.starts[1:])
        for number in np.random.permutation(len(batches)) if self.shuffle else range(len(batches)):
            yield batches[number].tolist()


def batch_starts_by_tokens(max_tokens: int, lengths: np.ndarray) -> list[int]:
    """Cut samples that are sorted longest first into batches, and return the offset of each batch.

    A batch has at most `max_tokens` tokens once it is padded to its first, longest sample. For example, the
    lengths [5, 4, 3, 2, 2] and a limit of 10 give [0, 2]. Raise an InputError if one sample is over the
    limit.
    """
    if lengths.max() > max_tokens:
        raise InputError(
            f"sample {lengths.argmax()} has {lengths.max()} tokens, more than `max_tokens: {max_tokens}`; "
            "raise that, or truncate the samples"
        )
    descending = np.sort(lengths)[::-1]
    starts, start = [], 0
    while start < len(lengths):
        starts.append(start)
        start += math.floor(max_tokens / max(descending[start], 1))
    return starts


def read_lengths(dataset: Any, key: int | str) -> Iterator[int]:
    """Load every sample of the dataset, and yield the length of its sequence `sample[key]`."""
    in_batches = loads_batches(dataset)
    for start in range(0, len(dataset), READ_AT_ONCE):
        indices = list(range(start, min(start + READ_AT_ONCE, len(dataset))))
        try:
            samples = dataset.__getitems__(indices) if in_batches else [dataset[index] for index in indices]
        except Exception as error:
            reraise_with_note(f"reading the lengths of samples {start} to {indices[-1]}", error)
        yield from (length_of(sample, key) for sample in samples)


def length_of(sample: Any, key: int | str) -> int:
    """Return the length of the sequence `sample[key]`. If that is a number, it is taken as the length.

    A sample that is neither a dict nor a tuple is itself the sequence, and `key` is ignored.
    """
    keys: list[Any] = []
    if isinstance(sample, Mapping):
        keys = list(sample)
    elif isinstance(sample, tuple):
        keys = list(range(len(sample)))
    if keys and key not in keys:
        raise InputError(
            f"LengthBatches' `key`: a sample has no `{key}`; {suggest(str(key), map(str, keys))}"
        )
    value = sample[key] if keys else sample
    if isinstance(value, Integral) or getattr(value, "ndim", None) == 0:
        return int(value)
    if not isinstance(value, Sized):
        raise InputError(
            f"LengthBatches' `key`: `{key}` is a {type(value).__name__}; name a sequence or a length"
        )
    return len(value)
