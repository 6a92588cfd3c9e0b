"""Observing which components depend on the run's seed, because their constructors draw random numbers."""

import random
from typing import Any

import numpy as np
import torch

from concern.config.nodes import KeyPath
from concern.config.plan import Call, Construction


class ObservedConstruction(Construction):
    """A builder of components that collects in `random_calls` the constructors which drew random numbers.

    Only the global generators are observed. A dataset whose constructor draws from them differs from seed to
    seed, without anyone having changed the data.
    """

    def __init__(self, *arguments: Any) -> None:
        """Take the arguments of Construction, and extend its seeding callback to record generator states."""
        super().__init__(*arguments)
        self.random_calls: set[Call] = set()
        self.seed_for, self.before = self.before, self.seed_and_take_snapshot
        self.snapshot: Any = None

    def seed_and_take_snapshot(self, path: KeyPath) -> None:
        """Seed the generators for the component at this key path, and remember their states."""
        self.seed_for(path)
        self.snapshot = generator_states()

    def construct(self, call: Call) -> Any:
        """Build a component, and note whether its constructor changed the state of a generator."""
        component = super().construct(call)
        if call.ready_made is None and not call.partial and generator_states() != self.snapshot:
            self.random_calls.add(call)
        return component


def generator_states() -> tuple[Any, ...]:
    """Return the states of Python's, NumPy's and torch's global CPU generators, comparable with `==`."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, numpy_position, *_ = numpy_state
    return random.getstate(), numpy_keys.tobytes(), numpy_position, torch.get_rng_state().numpy().tobytes()
