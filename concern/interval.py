"""The types of settings that say how often something happens in a run, or give a span of time."""

import re
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import core_schema

SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
SECONDS |= {"d": 86400, "day": 86400}
AMOUNT = r"(\d{1,12}(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"
CLOCK = re.compile(r"(?:(\d{1,3})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)


def seconds_in(text: str) -> float:
    """Return the seconds in `90s`, `1h 30min` or SLURM's `[days-]hh:mm:ss`, or 0 for any other text."""
    if clock := CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return days * 86400 + hours * 3600 + minutes * 60 + seconds
    if not re.fullmatch(f"(?:{AMOUNT}){{1,4}}", text, re.ASCII):
        return 0
    total = 0.0
    for amount, unit in re.findall(AMOUNT, text):
        singular = unit.removesuffix("s") if len(unit) > 2 else unit  # `ms` is not the plural of `m`.
        if singular not in SECONDS:
            return 0
        total += float(amount) * SECONDS[singular]
    return total


class Parsed:
    """The base class for a setting that is parsed from a number or a short text, such as `2 epochs`.

    pydantic validates an argument that is annotated with a subclass by calling the subclass's `parse`.
    """

    description = ""

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Convert the user's number or text to an instance, or raise a ValueError that says what to write."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.no_info_plain_validator_function(cls.parse)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": ["number", "string"], "description": cls.description}


@dataclass(frozen=True)
class Duration(Parsed):
    """A span of time, such as a time limit."""

    seconds: float

    description = "a span of time"

    def __str__(self) -> str:
        return f"{self.seconds:f}s"

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Parse a number of seconds or a string such as `1h 30min`. Raise ValueError for anything else."""
        seconds = value if type(value) in (int, float) else seconds_in(str(value).strip().lower())
        if not 0 < seconds < 1e12:
            raise ValueError("write seconds, or text such as `45min`, `1h 30min` or `12:00:00`")
        return cls(seconds)


@dataclass(frozen=True)
class Interval(Parsed):
    """How often something happens in a run: once in every `amount` steps, epochs or seconds.

    With the unit `time`, as in `20 times`, it happens `amount` times in all, spread evenly over the run.
    """

    amount: float
    unit: str = "step"  # "step", "epoch", "second" or "time"

    description = "an interval"

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}s"

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Parse a number of steps or a string such as `2 epochs`. Raise ValueError for anything else."""
        text = f"{value} steps" if type(value) is int else str(value).strip().lower()
        if seconds := seconds_in(text):
            return cls(seconds, "second")
        if text.isalpha():  # A unit alone, such as `epoch`, means one of that unit.
            text = f"1 {text}"
        if match := re.fullmatch(AMOUNT, text, re.ASCII):
            amount, unit = float(match[1]), match[2].removesuffix("s")
            is_whole_count = unit in ("step", "time") and amount.is_integer()
            if amount > 0 and (unit == "epoch" or is_whole_count):
                return cls(amount, unit)
        raise ValueError("write a number of steps, or `2 epochs`, `0.25 epoch`, `10min` or `20 times`")
