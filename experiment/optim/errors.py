"""Errors in the section `train.scheduler` that are found only after the model has been built."""

from collections.abc import Iterator
from contextlib import contextmanager

from concern.errors import InputError


class OptimizerError(InputError):
    """A mistake in the experiment file's `train.scheduler` that shows only once the model is built."""

    keys: tuple[str, ...] = ()  # These lead from `train.scheduler` to the mistake.


@contextmanager
def errors_under(*keys: str) -> Iterator[None]:
    """Prepend `keys` to the key path of any OptimizerError that the block raises.

    The message can then say where the mistake is. For example, `errors_under("parts", "head")` points it at
    `train.scheduler.parts.head`.
    """
    try:
        yield
    except OptimizerError as error:
        error.keys = (*keys, *error.keys)
        raise
