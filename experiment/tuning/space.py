"""The search space: the ranges and choices that the command line gives for each searched setting."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from concern.config.mistakes import Mistake
from concern.config.nodes import Origin, Source, interpret
from concern.config.overrides import split_path
from concern.errors import suggest
from experiment.tuning.values import RANGE_KINDS, RANGE_START, split_values

# Hydra, Ray and Optuna use these names for ranges. Each maps to the advice in labrig's error message.
FIXES_BY_RANGE_NAME = {
    "interval": "write `uniform(low,high)`",
    "float": "write `uniform(low,high)`",
    "loguniform": "write `log(low,high)`",
    "log_uniform": "write `log(low,high)`",
    "tag": "write `log(low,high)`",
    "range": "write `int(low,high)`, which includes both",
    "randint": "write `int(low,high)`, which includes both",
    "choice": "list the values, as in `a,b,c`",
}
# This matches a range inside a list or a mapping, as in `[1, int(2,8)]`.
INNER_RANGE = re.compile(rf"[\[,:]\s*({'|'.join(RANGE_KINDS)})\(")
MAX_RANGE_BOUND = 10**15  # Optuna stores whole numbers as floats, which are exact only up to about here.


@dataclass(frozen=True)
class Dimension:
    """One setting that is searched, with its range or its choices.

    Args:
        typed_override: The whole override as the user typed it, such as `train.ema=uniform(0.9,0.99)`.
        path: The setting's dotted path.
        kind: One of RANGE_KINDS, or `choice`.
        values: The two bounds of a range, or the text of each choice.
    """

    typed_override: str
    path: str
    kind: str
    values: tuple[Any, ...]

    @property
    def is_integer(self) -> bool:
        """Whether this is a range of whole numbers."""
        return self.kind.endswith("int")

    @property
    def size(self) -> float:
        """The number of different values, which is infinite for a range of real numbers."""
        if self.kind == "choice":
            return len(self.values)
        return self.values[1] - self.values[0] + 1 if self.is_integer else math.inf

    @property
    def values_to_check(self) -> list[Any]:
        """The values with which the experiment is loaded before the search, to find mistakes in the range.

        These are all the choices, or both bounds. A range of real numbers adds a non-integer value, which
        reveals a setting that accepts only integers.
        """
        if self.kind == "choice" or self.is_integer:
            return list(self.values)
        low, high = self.values
        return [low, high, self.round_value(low + min(high - low, 1) / 3)]

    def round_value(self, value: Any) -> Any:
        """Return a sampled real number rounded to about four digits, and an integer or a choice unchanged.

        Rounded values are easier to read, and the range still contains over a thousand distinct ones. The
        result stays within the bounds.
        """
        if self.kind == "choice" or self.is_integer:
            return value
        low, high = self.values
        scale = min(value, high - low) if self.kind == "log" else high - low
        return min(max(round(value, 3 - math.floor(math.log10(scale))), low), high)

    def override(self, value: Any) -> str:
        """Return the override that sets this setting to one value, such as `train.epochs=5`."""
        return f"{self.path}={value}"

    def offset_of(self, value: Any) -> int:
        """Return the character index of a choice or a bound in `typed_override`, for an error to point at.

        For a value between the bounds, return the index at which the range begins.
        """
        start = self.typed_override.index("=") + 1
        if self.kind == "choice":
            return self.typed_override.index(value, start)
        if value not in self.values:
            return start
        bound_start = self.typed_override.index("(" if value == self.values[0] else ",", start) + 1
        return len(self.typed_override) - len(self.typed_override[bound_start:].lstrip())

    def mistake(self, problem: str, fix: str) -> Mistake:
        """Return a mistake that points at this setting's range, as the user typed it."""
        return Mistake(
            origin_in(self.typed_override, self.typed_override.index("=") + 1), (self.path,), problem, fix
        )


def origin_in(typed_override: str, offset: int) -> Origin:
    """Return the location of the character at `offset` in a command-line override, for an error message."""
    return Origin(Source("override", typed_override), 1, offset + 1)


class Space:
    """A search's command-line overrides, split into the searched `dimensions` and the `fixed_overrides`.

    A fixed override has one value, which all trials use. An override that cannot be parsed is in neither
    list, and has an entry in `mistakes`.
    """

    def __init__(self, overrides: Sequence[str]) -> None:
        """Sort a search's command-line overrides into searched ranges, fixed values and mistakes."""
        self.dimensions: list[Dimension] = []
        self.fixed_overrides: list[str] = []
        self.mistakes: list[Mistake] = []
        seen_paths = set()
        for typed_override in overrides:
            key, _, text = typed_override.partition("=")
            path = ".".join(split_path(key))
            try:
                if path in seen_paths:
                    raise RangeError("it is given twice", "give it once, with no space after a comma")
                dimension = read_dimension(typed_override, path, text)
            except RangeError as error:
                self.mistakes.append(Mistake(origin_in(typed_override, len(key) + 1), (path,), *error.args))
                continue
            seen_paths.add(path)
            if dimension:
                self.dimensions.append(dimension)
            else:
                self.fixed_overrides.append(typed_override)

    @property
    def size(self) -> float:
        """The number of different combinations of values, which may be infinite."""
        return math.prod(dimension.size for dimension in self.dimensions)

    @property
    def first_values(self) -> dict[str, Any]:
        """The lower bound or first choice of each searched setting, by its dotted key."""
        return {dimension.path: dimension.values[0] for dimension in self.dimensions}

    def overrides(self, values: dict[str, Any]) -> list[str]:
        """Return the `path=value` overrides of one trial: the fixed ones, and one for each searched setting.

        `values` has the trial's value for each searched setting, by dotted path.
        """
        return [
            *self.fixed_overrides,
            *(dimension.override(values[dimension.path]) for dimension in self.dimensions),
        ]


class RangeError(Exception):
    """A malformed range or list of values in an override. Its two arguments are the problem and its fix."""


def read_dimension(typed_override: str, path: str, text: str) -> Dimension | None:
    """Parse an override's value as a range or a list of choices. Return None if it is a single value.

    Raise a RangeError if the range or list is malformed. For the `typed_override` `seed=0,1`, `path` is
    `seed` and `text` is `0,1`.
    """
    if match := RANGE_START.fullmatch(text):
        kind = match["name"].lower()
        if kind not in RANGE_KINDS:
            default_fix = f"{suggest(kind, RANGE_KINDS)}; put text in quotes of its own"
            fix = FIXES_BY_RANGE_NAME.get(kind, default_fix)
            raise RangeError(f"there is no range `{match['name']}`", fix)
        return Dimension(typed_override, path, kind, read_bounds(kind, match["rest"]))
    if text.lstrip().startswith(("[", "{")) and INNER_RANGE.search(text):
        raise RangeError(
            "a range cannot stand inside a list or a mapping",
            f"give it its own path, as `{path}.0` or `{path}.lr`",
        )
    choices = split_values(text)
    if len(choices) == 1:
        return None
    if not all(choices):
        raise RangeError("a value is empty", "write `a,b`, with no space after a comma")
    if any(map(RANGE_START.fullmatch, choices)):
        raise RangeError("a list of values holds a range", "give one range, or list the values")
    return Dimension(typed_override, path, "choice", tuple(choices))


def read_bounds(kind: str, text: str) -> tuple[Any, Any]:
    """Parse a range's bounds and return (low, high), or raise a RangeError.

    `text` is what follows the opening bracket: for `log(1e-5,0.1)`, `kind` is `log` and `text` is
    `1e-5,0.1)`.
    """
    match = re.fullmatch(r"([^(),]*),([^(),]*)\)\s*", text)
    if not match:
        raise RangeError(
            f"`{kind}` takes two numbers, in brackets",
            f"write `{kind}(low,high)`, with quotes around the override",
        )
    low, high = bounds = [interpret(bound_text.strip()) for bound_text in match.groups()]
    for bound, bound_text in zip(bounds, match.groups(), strict=True):
        if type(bound) not in (int, float):
            raise RangeError(f"`{bound_text.strip()}` is not a number", "write one such as 16, 0.5 or 1e-3")
        if not abs(bound) <= MAX_RANGE_BOUND:
            raise RangeError(
                f"`{bound_text.strip()}` is too large", f"keep the bounds within ±{MAX_RANGE_BOUND:.0e}"
            )
        if kind.endswith("int") and bound % 1:
            raise RangeError(
                f"`{bound_text.strip()}` is not a whole number", "round it, or use `uniform` or `log`"
            )
    if low >= high:
        raise RangeError("the first bound is not below the second", "swap them, or give one value")
    if kind.startswith("log") and low <= 0:
        raise RangeError(
            f"a `{kind}` range lies above 0", "give the values themselves, as in `log(1e-5,1e-1)`"
        )
    return (int(low), int(high)) if kind.endswith("int") else (float(low), float(high))
