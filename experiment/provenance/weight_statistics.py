"""Testing whether two sets of weights may be random draws from one initialisation.

A script that does not seed torch builds its model with other weights at each start. Those are independent
draws from the same distributions, whereas weights that were trained or loaded from another file are not.
"""

import math
from typing import NamedTuple

from torch import Tensor

MIN_VALUES = 16  # Fewer values say too little about their distribution.
STANDARD_ERRORS = 7  # Two independent draws practically never differ by more.
SIGNS, MAX_EQUAL_SIGNS = 64, 57  # Independent draws agree in more with a probability of 5e-12.


class Statistics(NamedTuple):
    """A summary of some values of one tensor."""

    size: int
    mean: float
    deviation: float
    signs: str  # For each of the first values, this has "1" if it is above their median, and otherwise "0".


def statistics_of(values: Tensor) -> Statistics:
    """Return the summary of a one-dimensional tensor."""
    if len(values) < 2 or values.is_complex() or values.is_quantized:
        return Statistics(0, 0, 0, "")
    values = values.cpu().double().nan_to_num(0, 0, 0)
    signs = values[:SIGNS] > values[:SIGNS].median()
    return Statistics(
        len(values), values.mean().item(), values.std().item(), "".join(map(str, signs.int().tolist()))
    )


def may_be_redrawn(first: Statistics, second: Statistics) -> bool:
    """Return whether two tensors with different values may be independent draws from one distribution."""
    if first.size < 2:
        return True
    if not (first.deviation and second.deviation):  # A constant is not drawn.
        return first.size < MIN_VALUES and bool(first.deviation or second.deviation)
    if first.size < MIN_VALUES:
        return True
    tolerance = STANDARD_ERRORS / math.sqrt(first.size)
    are_means_close = abs(first.mean - second.mean) < tolerance * math.hypot(
        first.deviation, second.deviation
    )
    are_deviations_close = abs(math.log(first.deviation / second.deviation)) < tolerance
    are_signs_balanced = first.signs.count("1") == SIGNS // 2  # They are not if many values are equal.
    are_related = are_signs_balanced and sum(map(str.__eq__, first.signs, second.signs)) > MAX_EQUAL_SIGNS
    return are_means_close and are_deviations_close and not are_related
