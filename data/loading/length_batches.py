"""Batches of samples that are about equally long, which need little padding."""

import math
from collections.abc import Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import numpy as np
from pydantic import PositiveInt

from concern.config.slots import Objection
from concern.errors import InputError, suggest
from concern.roles import Dataset
from data.dataset_interface import lengths_of, loads_batches
from data.loading.fetcher import fail_while

# Samples are sorted within pools of this many batches. With more, batches would repeat from epoch to epoch.
POOLED_BATCHES = 50
READ_AT_ONCE = 256


class LengthBatches:
    """A `batch_sampler` that puts samples of about the same length together.

    Every epoch has each sample once, and the same number of batches.

    Args:
        dataset: Each sample is read once for its length, unless the dataset has a list `lengths`.
        batch_size: The number of samples in a batch.
        max_tokens: In place of `batch_size`, the most tokens in a batch that is padded to its longest sample.
        key: The part of a sample that is the sequence, or its length: a dict's key or a tuple's position.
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
            self.pool, self.starts = len(dataset), starts_within(max_tokens, self.lengths)
        else:
            size = batch_size or 1
            self.pool, self.starts = size * POOLED_BATCHES, list(range(0, len(dataset), size))

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if not (arguments.get("batch_size") or arguments.get("max_tokens")):
            yield Objection(None, "LengthBatches needs a size", "add `batch_size` or `max_tokens` to it")

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:
        size = len(self.lengths)
        order = np.random.permutation(size) if self.shuffle else np.arange(size)
        # Within each pool, the longest samples come first.
        order = order[np.lexsort((-self.lengths[order], np.arange(size) // self.pool))]
        batches = np.split(order, self.starts[1:])
        for number in np.random.permutation(len(batches)) if self.shuffle else range(len(batches)):
            yield batches[number].tolist()


def starts_within(max_tokens: int, lengths: np.ndarray) -> list[int]:
    """Return where each batch of at most `max_tokens` starts, among the samples sorted longest first."""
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
    """Yield the length of each sample, by loading them all."""
    in_batches = loads_batches(dataset)
    for start in range(0, len(dataset), READ_AT_ONCE):
        indices = list(range(start, min(start + READ_AT_ONCE, len(dataset))))
        try:
            samples = dataset.__getitems__(indices) if in_batches else [dataset[index] for index in indices]
        except Exception as error:
            fail_while(f"reading the lengths of samples {start} to {indices[-1]}", error)
        yield from (length_of(sample, key) for sample in samples)


def length_of(sample: Any, key: int | str) -> int:
    """Return the length of the sequence that a sample has under `key`, or the number that it has there.

    A sample that is neither a dict nor a tuple is itself the sequence.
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
