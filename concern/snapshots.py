"""Helpers for detecting whether an object's state has changed since an earlier snapshot.

Three safety checks use them: for the data workers' copies of a dataset, for a captured CUDA graph, and for
`labrig check --rehearse`. Each finds the objects with `concern.attributes`, keeps references to the small
values and a `concern.digests.digest` of the large ones, and compares them later.
"""

import itertools
import operator
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from concern.attributes import SCALAR_TYPES

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# labrig reseeds these for each batch and each step, so a component may hold them and draw from them.
GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


def is_unmanaged_generator(value: Any) -> bool:
    """Return whether the value is a random generator or `itertools.count` that labrig does not reseed.

    That excludes the global generators, which labrig reseeds, and `random.SystemRandom`, which has no state.
    """
    if not isinstance(value, (*GENERATOR_TYPES, itertools.count)):
        return False
    return value not in GLOBAL_GENERATORS and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    """Return the state of a random generator or an `itertools.count`, as a value that `==` can compare."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return numpy_state_values(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return numpy_state_values(generator.get_state(legacy=False))
    return repr(generator)


def numpy_state_values(state: Any) -> Any:
    """Make a NumPy generator's state comparable with `==`: dicts become tuples, and arrays become bytes."""
    if isinstance(state, dict):
        return tuple(map(numpy_state_values, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def is_unchanged(value: Any, earlier_value: Any) -> bool:
    """Return whether a value is the earlier object itself, or an equal scalar or tuple.

    Scalars are compared by value because a hook may assign an equal number again at each step. Any other
    object is compared by identity, so a replacement counts as a change, and a change in place does not.
    """
    if value is earlier_value:
        return True
    if type(value) is not type(earlier_value):
        return False
    if isinstance(value, tuple):
        return are_unchanged(value, earlier_value)
    return isinstance(value, SCALAR_TYPES) and bool(value == earlier_value)


def are_unchanged(values: Collection[Any], earlier_values: Collection[Any]) -> bool:
    """Return whether two sequences are equally long, and each item is unchanged (see `is_unchanged`)."""
    if len(values) != len(earlier_values):
        return False
    # Comparing identities alone is much faster, and is nearly always enough.
    return all(map(operator.is_, values, earlier_values)) or all(map(is_unchanged, values, earlier_values))


def is_constant(value: Any) -> bool:
    """Return whether the value cannot change in place: it is a scalar, or a tuple of such values."""
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, SCALAR_TYPES)
