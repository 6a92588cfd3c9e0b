"""Short stand-ins for values, by which two processes can tell whether they hold the same bits."""

import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from concern.tensors import raw_bytes

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
CONTAINERS = (Mapping, list, tuple, deque, set, frozenset)
DEEPEST = 8


def digest(value: Any) -> str:
    hasher = hashlib.sha256()
    for part in parts_of(value, DEEPEST):
        hasher.update(part)
    return hasher.hexdigest()[:16]


def parts_of(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, PLAIN):
        yield repr(value).encode()
    elif isinstance(value, torch.Tensor):
        yield raw_bytes(value).cpu().numpy()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != object:  # noqa: E721 - a dtype's own ==
        yield value.tobytes()
    elif depth:
        for item in items_of(value):
            yield from parts_of(item, depth - 1)


def items_of(value: Any) -> list[Any]:
    if isinstance(value, GENERATORS):
        return [generator_state(value)]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(value)
    return list(getattr(value, "__dict__", {}).values())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return (
        generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state()
    )
