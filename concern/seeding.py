"""Seeds computed from the run's seed and a position in the run, so checkpoints need no generator state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*position: int | str) -> int:
    """A 64-bit seed that depends on `position` alone, in every process and on every machine."""
    text = "\0".join(map(str, position))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")


def generator(*position: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(*position)))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Seeding inside does not decide what the caller's own code draws afterwards on the CPU."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def seed_globals(*position: int | str, device: torch.device = CPU) -> None:
    """Reseed the global generators of Python, NumPy and torch, and that of `device`."""
    seed = derive_seed(*position)
    # Python and NumPy share an algorithm; seeded alike, they could draw the same numbers.
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend: 80 times slower
    if device != CPU:
        torch.get_device_module(device).manual_seed(seed)
