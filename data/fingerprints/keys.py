"""The 64-bit hashes, called keys in this package, of which a dataset's fingerprint is made.

Runs store these hashes and the digests that are made of them, so the algorithms here must never change.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

Keys = np.ndarray  # This is a one-dimensional array of hashes, as uint64.

MAX_VECTORISED_BYTES = 128  # Longer rows are quicker to hash one at a time.


def key_of_bytes(content: Any) -> int:
    """Return a 64-bit hash of bytes, or of any other contiguous buffer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def key_of(value: Any) -> int:
    """Return a 64-bit hash of a value's `repr`, which must be complete, as for a tuple of numbers."""
    return key_of_bytes(repr(value).encode(errors="surrogatepass"))


def as_keys(keys: Iterable[int]) -> Keys:
    """Return 64-bit hashes as a uint64 array."""
    return np.fromiter(keys, np.uint64)


def scramble(numbers: np.ndarray) -> Keys:
    """Return a 64-bit hash of each integer in an array, by the SplitMix64 function."""
    keys = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def join_columns(columns: Iterable[Keys], length: int) -> Keys:
    """Combine several arrays of `length` hashes into one hash per row. The order of the arrays matters."""
    keys = np.zeros(length, np.uint64)
    for column in columns:
        keys = scramble(scramble(keys) + column)
    return keys


def row_keys(array: np.ndarray) -> Keys:
    """Return a 64-bit hash of each row of an array, which must contain no Python objects."""
    row_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(len(array), -1)
    if row_bytes.shape[1] > MAX_VECTORISED_BYTES:
        return as_keys(map(key_of_bytes, row_bytes))
    words = np.pad(row_bytes, ((0, 0), (0, -row_bytes.shape[1] % 8))).view("<u8")
    return join_columns(words.T, len(array))


def segment_keys(item_keys: Keys, ends: np.ndarray) -> Keys:
    """Return one hash for each of several variable-length lists, given the hashes of all their items.

    List `i` has the hashes `item_keys[ends[i] : ends[i + 1]]`. The order within a list matters.
    """
    lengths = np.diff(ends)
    positions_in_list = np.arange(ends[0], ends[-1]) - np.repeat(ends[:-1], lengths)
    sums = np.zeros(len(positions_in_list) + 1, np.uint64)
    np.cumsum(scramble(item_keys[ends[0] : ends[-1]] + scramble(positions_in_list)), out=sums[1:])
    return np.diff(sums[ends - ends[0]])


def key_of_set(keys: Keys) -> int:
    """Combine an array of hashes into one hash that does not depend on their order."""
    return key_of_bytes(np.sort(keys).astype("<u8"))


def are_among(keys: Keys, other_keys: Keys) -> np.ndarray:
    """Return for each hash in `keys` whether it is in `other_keys`. This starts faster than `np.isin`."""
    if not len(other_keys):
        return np.zeros(len(keys), bool)
    sorted_keys = np.sort(other_keys)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def spread(size: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices in `range(size)`, or all of them if `size` is smaller."""
    count = min(count, size)
    return [number * size // count for number in range(count)]
