"""Keys: 64-bit hashes of values, with one key for each sample of a dataset.

Runs store keys and the digests that are made of them, so the algorithms here must never change.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

Keys = np.ndarray  # This is a one-dimensional array of uint64.

MAX_VECTORISED_BYTES = 128  # Longer rows are quicker to hash one at a time.


def key_of_bytes(content: Any) -> int:
    """Return the key of bytes, or of any other contiguous buffer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def key_of(value: Any) -> int:
    """Return the key of a value whose `repr` shows all its content, such as a tuple of numbers and text."""
    return key_of_bytes(repr(value).encode(errors="surrogatepass"))


def as_keys(keys: Iterable[int]) -> Keys:
    return np.fromiter(keys, np.uint64)


def scramble(numbers: np.ndarray) -> Keys:
    """Return a key for each whole number, by the SplitMix64 function."""
    keys = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def join_columns(columns: Iterable[Keys], length: int) -> Keys:
    """Return one key for each of `length` rows, which depends on the row's key in every column, in order."""
    keys = np.zeros(length, np.uint64)
    for column in columns:
        keys = scramble(scramble(keys) + column)
    return keys


def row_keys(array: np.ndarray) -> Keys:
    """Return a key for each row of an array that holds no Python objects."""
    row_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(len(array), -1)
    if row_bytes.shape[1] > MAX_VECTORISED_BYTES:
        return as_keys(map(key_of_bytes, row_bytes))
    words = np.pad(row_bytes, ((0, 0), (0, -row_bytes.shape[1] % 8))).view("<u8")
    return join_columns(words.T, len(array))


def segment_keys(item_keys: Keys, ends: np.ndarray) -> Keys:
    """Return a key for each run of items. Run `i` has the items from `ends[i]` up to `ends[i + 1]`."""
    lengths = np.diff(ends)
    places = np.arange(ends[0], ends[-1]) - np.repeat(ends[:-1], lengths)
    sums = np.zeros(len(places) + 1, np.uint64)
    np.cumsum(scramble(item_keys[ends[0] : ends[-1]] + scramble(places)), out=sums[1:])
    return np.diff(sums[ends - ends[0]])


def key_of_set(keys: Keys) -> int:
    """Return one key for all these keys, whatever their order."""
    return key_of_bytes(np.sort(keys).astype("<u8"))


def are_among(keys: Keys, other_keys: Keys) -> np.ndarray:
    """Return for each key whether it is one of `other_keys`. It starts up more quickly than `np.isin`."""
    if not len(other_keys):
        return np.zeros(len(keys), bool)
    sorted_keys = np.sort(other_keys)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def spread(size: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices below `size`, or all of them if there are no more."""
    count = min(count, size)
    return [number * size // count for number in range(count)]
