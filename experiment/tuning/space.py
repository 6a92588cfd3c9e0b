"""What a search may choose from, as the command line gives it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from concern.config.mistakes import Mistake
from concern.config.nodes import Origin, Source, interpret
from concern.config.overrides import split_path
from concern.errors import suggest
from experiment.tuning.sweep import CALL, RANGES, split_values

# Hydra's, Ray's and Optuna's names for the same.
OTHER_NAMES = {
    "interval": "write `uniform(low,high)`",
    "float": "write `uniform(low,high)`",
    "loguniform": "write `log(low,high)`",
    "log_uniform": "write `log(low,high)`",
    "tag": "write `log(low,high)`",
    "range": "write `int(low,high)`, which includes both",
    "randint": "write `int(low,high)`, which includes both",
    "choice": "list the values, as in `a,b,c`",
}
INNER_RANGE = re.compile(rf"[\[,:]\s*({'|'.join(RANGES)})\(")
LARGEST_WHOLE = 10**15  # Optuna keeps whole numbers as floats


@dataclass(frozen=True)
class Dimension:
    """One setting that is searched."""

    word: str  # as it was typed
    path: str
    kind: str  # one of RANGES, or `choice`
    values: tuple[Any, ...]  # the two bounds, or the text of each choice

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def size(self) -> float:
        if self.kind == "choice":
            return len(self.values)
        return self.values[1] - self.values[0] + 1 if self.is_whole else math.inf

    @property
    def probes(self) -> list[Any]:
        """Values with which the check finds what is wrong with the range."""
        if self.kind == "choice" or self.is_whole:
            return list(self.values)
        low, high = self.values
        return [low, high, self.rounded(low + min(high - low, 1) / 3)]  # the last is no whole number

    def rounded(self, value: Any) -> Any:
        """To digits that people can read, which still leave over a thousand values."""
        if self.kind == "choice" or self.is_whole:
            return value
        low, high = self.values
        scale = min(value, high - low) if self.kind == "log" else high - low
        return min(max(round(value, 3 - math.floor(math.log10(scale))), low), high)

    def override(self, value: Any) -> str:
        return f"{self.path}={value}"

    def offset_of(self, value: Any) -> int:
        """Where a choice or a bound stands in the word, or else where the range begins."""
        start = self.word.index("=") + 1
        if self.kind == "choice":
            return self.word.index(value, start)
        if value not in self.values:
            return start
        after = self.word.index("(" if value == self.values[0] else ",", start) + 1
        return len(self.word) - len(self.word[after:].lstrip())

    def mistake(self, problem: str, fix: str) -> Mistake:
        return Mistake(place_in(self.word, self.word.index("=") + 1), (self.path,), problem, fix)


def place_in(word: str, offset: int) -> Origin:
    return Origin(Source("override", word), 1, offset + 1)


class Space:
    """The overrides with a range or several values. The others are `fixed`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.dimensions: list[Dimension] = []
        self.fixed: list[str] = []
        self.mistakes: list[Mistake] = []
        seen = set()
        for word in words:
            key, _, text = word.partition("=")
            path = ".".join(split_path(key))
            try:
                if path in seen:
                    raise Wrong("it is given twice", "give it once, with no space after a comma")
                dimension = read_dimension(word, path, text)
            except Wrong as wrong:
                self.mistakes.append(Mistake(place_in(word, len(key) + 1), (path,), *wrong.args))
                continue
            seen.add(path)
            if dimension:
                self.dimensions.append(dimension)
            else:
                self.fixed.append(word)

    @property
    def size(self) -> float:
        return math.prod(dimension.size for dimension in self.dimensions)

    @property
    def first(self) -> dict[str, Any]:
        return {dimension.path: dimension.values[0] for dimension in self.dimensions}

    def overrides(self, chosen: dict[str, Any]) -> list[str]:
        return [*self.fixed, *(dimension.override(chosen[dimension.path]) for dimension in self.dimensions)]


class Wrong(Exception):
    """A problem and its fix."""


def read_dimension(word: str, path: str, text: str) -> Dimension | None:
    if call := CALL.fullmatch(text):
        kind = call["name"].lower()
        if kind not in RANGES:
            fix = OTHER_NAMES.get(kind) or suggest(kind, RANGES) + "; put text in quotes of its own"
            raise Wrong(f"there is no range `{call['name']}`", fix)
        return Dimension(word, path, kind, read_bounds(kind, call["rest"]))
    if text.lstrip().startswith(("[", "{")) and INNER_RANGE.search(text):
        raise Wrong(
            "a range cannot stand inside a list or a mapping",
            f"give it its own path, as `{path}.0` or `{path}.lr`",
        )
    choices = split_values(text)
    if len(choices) == 1:
        return None
    if not all(choices):
        raise Wrong("a value is empty", "write `a,b`, with no space after a comma")
    if any(map(CALL.fullmatch, choices)):
        raise Wrong("a list of values holds a range", "give one range, or list the values")
    return Dimension(word, path, "choice", tuple(choices))


def read_bounds(kind: str, text: str) -> tuple[Any, Any]:
    inside = re.fullmatch(r"([^(),]*),([^(),]*)\)\s*", text)
    if not inside:
        raise Wrong(
            f"`{kind}` takes two numbers, in brackets",
            f"write `{kind}(low,high)`, with quotes around the override",
        )
    low, high = bounds = [interpret(one.strip()) for one in inside.groups()]
    for bound, written in zip(bounds, inside.groups(), strict=True):
        if type(bound) not in (int, float):
            raise Wrong(f"`{written.strip()}` is not a number", "write one such as 16, 0.5 or 1e-3")
        if not abs(bound) <= LARGEST_WHOLE:
            raise Wrong(f"`{written.strip()}` is too large", f"keep the bounds within ±{LARGEST_WHOLE:.0e}")
        if kind.endswith("int") and bound % 1:
            raise Wrong(f"`{written.strip()}` is not a whole number", "round it, or use `uniform` or `log`")
    if low >= high:
        raise Wrong("the first bound is not below the second", "swap them, or give one value")
    if kind.startswith("log") and low <= 0:
        raise Wrong(f"a `{kind}` range lies above 0", "give the values themselves, as in `log(1e-5,1e-1)`")
    return (int(low), int(high)) if kind.endswith("int") else (float(low), float(high))
