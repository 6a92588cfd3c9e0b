"""Loading one sample with the loader's random generator, through whichever method a dataset overrides."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np

from data.dataset_interface import draws_samples, draws_uint8_samples

DrawSample = Callable[[int, np.random.Generator], Any]  # It takes a sample's index and its generator.

# This is the loader's generator while a subclass's `__getitem__` runs, and None at other times. That method
# takes only an index, so the built-in `__getitem__` that it calls reads the generator from here. Otherwise a
# sample would get the same augmentation in every epoch.
loader_generator: ContextVar[np.random.Generator | None] = ContextVar("loader_generator", default=None)


def draw_function(dataset: Any, keeps_uint8: bool = False) -> DrawSample:
    """Return the function that loads a sample of a map-style dataset, given an index and a generator.

    That is the dataset's `draw_sample`, or its `draw_uint8_sample` if there is one and `keeps_uint8` is true.
    A dataset is indexed instead if it has no `draw_sample`, or if that method would bypass its `__getitem__`.
    """
    if not draws_samples(dataset):
        return lambda index, _: dataset[index]
    if overrides_only_getitem(type(dataset)):  # type: ignore[arg-type]
        return partial(index_with_generator, dataset)
    if keeps_uint8 and draws_uint8_samples(dataset):
        return dataset.draw_uint8_sample
    return dataset.draw_sample


@cache
def overrides_only_getitem(dataset_class: Any) -> bool:
    """Return whether a class replaces the `__getitem__` of the base from which it inherits `draw_sample`.

    The answer is also True for a wrapper that has `draw_sample` only through its `__getattr__`.
    """
    for base in dataset_class.__mro__:
        if "draw_sample" in vars(base):
            return hasattr(base, "__getitem__") and base.__getitem__ is not dataset_class.__getitem__
    return hasattr(dataset_class, "__getattr__")


def index_with_generator(dataset: Any, index: int, rng: np.random.Generator) -> Any:
    """Return `dataset[index]`, and make any built-in dataset that this calls use `rng` for randomness."""
    token = loader_generator.set(rng)
    try:
        return dataset[index]
    finally:
        loader_generator.reset(token)
