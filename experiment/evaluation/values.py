"""Turning what a measurer returns into numbers by name."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from concern.errors import InputError
from experiment.run.metrics import metric_name


def as_floats(metrics: Any) -> dict[str, float]:
    """Return the dict that a measurer's `gather_measure` gave as a flat dict of floats, in the same order."""
    if not isinstance(metrics, Mapping) or not metrics:
        raise InputError(f"the measurer's gather_measure must return a dict of scores, not {metrics!r:.60}")
    floats = {}
    for key, value in metrics.items():
        for name, number in numbers_in(metric_name(key), value):
            if name in floats:
                raise InputError(f"the measurer gives two values that are both named `{name}`; rename one")
            floats[name] = number
    return floats


def numbers_in(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield the name and the value of each number in a score.

    A list gives `name_mean`, `name_0`, `name_1` and so on, and a dict gives `name_key` for each key. The mean
    leaves out NaN.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from numbers_in(f"{name}_{key}", item)
    elif isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and len(value) != 1):
        numbers = [number_of(name, item) for item in value]
        # The mean comes first, because the first score selects the `best` checkpoint by default.
        valid_numbers = [number for number in numbers if not math.isnan(number)]
        yield f"{name}_mean", sum(valid_numbers) / len(valid_numbers) if valid_numbers else math.nan
        yield from ((f"{name}_{index}", number) for index, number in enumerate(numbers))
    else:
        yield name, number_of(name, value)


def number_of(name: str, value: Any) -> float:
    """Return a number, a tensor of one number or an AverageMeter as a float. `name` is for the error."""
    try:
        value = value.avg if hasattr(value, "avg") else value
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"the measurer's `{name}` must be one number, or a list or dict of numbers, not {value!r:.60}"
        ) from None
