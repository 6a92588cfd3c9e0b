"""Mistakes in the section `train.scheduler` that the check cannot find, and their places in that section."""

from collections.abc import Iterator
from contextlib import contextmanager

from concern.errors import InputError


class OptimizerError(InputError):
    """A mistake in the file's `scheduler` that shows only once the model is known."""

    keys: tuple[str, ...] = ()  # These lead from `train.scheduler` to the mistake.


@contextmanager
def errors_under(*keys: str) -> Iterator[None]:
    """Put these keys in front of the `keys` of any OptimizerError that the block raises."""
    try:
        yield
    except OptimizerError as error:
        error.keys = (*keys, *error.keys)
        raise
