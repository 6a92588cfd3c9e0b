"""The random generators of a batch's samples, seeded all at once.

NumPy's `SeedSequence` takes several times as long to mix one seed as a cheap sample takes to load. This
module computes the same mix, which NumPy promises never to change, for all the seeds of a batch together.
The seeds lie side by side in one long Python integer, 64 bits apart, so one operation works on all of them.
For a small batch that is quicker than operations on arrays.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, permutations
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from concern.seeding import derive_seeds

WORD = 2**32
POOL_WORDS = 4
STATE_WORDS = 8
MIX_KEPT, MIX_ADDED = 0xCA01F9DD, WORD - 0x4973F715


def hash_constants(first: int, factor: int, length: int) -> list[tuple[int, int]]:
    """Return, for each of `length` hashes in a row, the number to XOR with and the one to multiply by."""
    terms = [first * pow(factor, power, WORD) % WORD for power in range(length + 1)]
    return list(pairwise(terms))


POOL_HASHES = hash_constants(0x43B0D7E5, 0x931E8875, POOL_WORDS**2)
STATE_HASHES = hash_constants(0x8B51F9DD, 0x58F38DED, STATE_WORDS)


class MixedSeed(ISeedSequence):
    """A stand-in for a SeedSequence, which hands PCG64 the four 64-bit words that were computed for it."""

    def __init__(self, state: np.ndarray) -> None:
        self.state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return self.state


def sample_generators(position: Sequence[int | str], keys: Sequence[int]) -> Iterator[np.random.Generator]:
    """Yield, for each key, a generator that draws the same numbers as `generator(*position, key)`."""
    for state in mix_seeds(derive_seeds(position, keys)):
        yield np.random.Generator(np.random.PCG64(MixedSeed(state)))  # type: ignore[arg-type]


def mix_seeds(seeds: bytes) -> np.ndarray:
    """Return a row of `SeedSequence(seed).generate_state(4, np.uint64)` for each 8 little-endian bytes."""
    ones = int.from_bytes((1).to_bytes(8, "little") * (len(seeds) // 8), "little")
    low_32, low_16 = ones * 0xFFFFFFFF, ones * 0xFFFF

    def hash_words(words: int, constants: tuple[int, int]) -> int:
        """Return the hash of one 32-bit word of each seed."""
        words = (words ^ constants[0] * ones) * constants[1] & low_32
        return words ^ words >> 16 & low_16

    packed = int.from_bytes(seeds, "little")
    pool = list(map(hash_words, (packed & low_32, packed >> 32 & low_32, 0, 0), POOL_HASHES))
    pairs = permutations(range(POOL_WORDS), 2)
    for (source, target), constants in zip(pairs, POOL_HASHES[POOL_WORDS:], strict=True):
        # The first product is cut to 32 bits, so that the sum cannot carry into the next seed.
        words = (pool[target] * MIX_KEPT & low_32) + hash_words(pool[source], constants) * MIX_ADDED & low_32
        pool[target] = words ^ words >> 16 & low_16
    state = list(map(hash_words, pool * 2, STATE_HASHES))
    halves = zip(state[::2], state[1::2], strict=True)
    columns = b"".join([(low | high << 32).to_bytes(len(seeds), "little") for low, high in halves])
    return np.frombuffer(columns, "<u8").reshape(4, -1).T.astype(np.uint64, order="C")
