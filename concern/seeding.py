"""Seeds derived from the run's seed and a position in the run, so checkpoints need no RNG state."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*position: int | str) -> int:
    """Return a 64-bit seed that depends on `position` alone, in every process and on every machine.

    A position is any sequence of numbers and words, such as the run's seed, `"step"` and the step's number.
    """
    text = "\0".join(map(str, position))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")


def derive_seeds(position: Sequence[int | str], keys: Iterable[int]) -> bytes:
    """Return `derive_seed(*position, key)` for each key, as 8 little-endian bytes each."""
    prefix = "".join([f"{part}\0" for part in position]).encode(errors="replace")
    return b"".join([hashlib.blake2b(prefix + str(key).encode(), digest_size=8).digest() for key in keys])


def generator(*position: int | str) -> np.random.Generator:
    """Return a new NumPy random generator that is seeded with `derive_seed(*position)`."""
    return np.random.Generator(np.random.PCG64(derive_seed(*position)))


def generator_states() -> tuple[Any, ...]:
    """Return the states of the global CPU generators of Python, NumPy and torch."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_generator_states(states: tuple[Any, ...]) -> None:
    """Restore the global CPU generators to what `generator_states` returned."""
    python_state, numpy_state, torch_state = states
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


def storable_states(device: torch.device) -> list[Any]:
    """Return the states of the global generators and that of `device`, as plain values and tensors."""
    python_state, (algorithm, keys, *rest), torch_state = generator_states()
    on_device = {} if device == CPU else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return [python_state, (algorithm, keys.tolist(), *rest), torch_state, on_device]


def restore_states(states: list[Any], device: torch.device) -> None:
    """Restore the generators to what `storable_states` returned, maybe for another kind of device."""
    *cpu_states, on_device = states
    set_generator_states(tuple(cpu_states))
    if device.type in on_device:
        torch.get_device_module(device).set_rng_state(on_device[device.type], device)


@contextmanager
def preserving_generators() -> Iterator[None]:
    """Restore the global CPU generators of Python, NumPy and torch when the block ends.

    So reseeding or drawing inside the block does not affect the random numbers that are drawn afterwards.
    """
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def seed_globals(*position: int | str, device: torch.device = CPU) -> None:
    """Reseed the global generators of Python, NumPy, torch and `device`.

    The seed is a hash of `position`, which is, for example, the run's seed, `"step"` and the step's number.
    """
    seed = derive_seed(*position)
    # Python and NumPy share an algorithm, so with the same seed they could draw the same numbers.
    random.seed(seed)
    np.random.seed(seed >> 32)
    # torch.manual_seed would seed every device backend, which takes 80 times as long.
    torch.default_generator.manual_seed(seed)
    if device != CPU:
        torch.get_device_module(device).manual_seed(seed)
