"""How often something happens in a run, and spans of time."""

import re
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import core_schema

SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
SECONDS |= {"d": 86400, "day": 86400}
AMOUNT = r"(\d{1,12}(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"
CLOCK = re.compile(r"(?:(\d{1,3})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)


def seconds_in(text: str) -> float:
    """Read `90s`, `1h 30min` or SLURM's `[days-]hh:mm:ss`; 0 if it is none of these."""
    if clock := CLOCK.fullmatch(text):
        return sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    if not re.fullmatch(f"(?:{AMOUNT}){{1,4}}", text, re.ASCII):
        return 0
    parts = [
        (float(n), unit.removesuffix("s") if len(unit) > 2 else unit) for n, unit in re.findall(AMOUNT, text)
    ]
    return sum(n * SECONDS[unit] for n, unit in parts) if all(unit in SECONDS for _, unit in parts) else 0


class Parsed:
    """A setting that is written as a number or a short text."""

    description = ""

    @classmethod
    def parse(cls, value: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.no_info_plain_validator_function(cls.parse)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": ["number", "string"], "description": cls.description}


@dataclass(frozen=True)
class Duration(Parsed):
    seconds: float

    description = "a span of time"

    def __str__(self) -> str:
        return f"{self.seconds:f}s"

    @classmethod
    def parse(cls, value: Any) -> Self:
        seconds = value if type(value) in (int, float) else seconds_in(str(value).strip().lower())
        if not 0 < seconds < 1e12:
            raise ValueError("write seconds, or text such as `45min`, `1h 30min` or `12:00:00`")
        return cls(seconds)


@dataclass(frozen=True)
class Interval(Parsed):
    amount: float
    unit: str = "step"  # or "epoch", "second" or "time" (`amount` times, spread evenly over the run)

    description = "an interval"

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}s"

    @classmethod
    def parse(cls, value: Any) -> Self:
        text = f"{value} steps" if type(value) is int else str(value).strip().lower()
        if seconds := seconds_in(text):
            return cls(seconds, "second")
        if match := re.fullmatch(AMOUNT, f"1 {text}" if text.isalpha() else text, re.ASCII):
            amount, unit = float(match[1]), match[2].removesuffix("s")
            if amount > 0 and (unit == "epoch" or (unit in ("step", "time") and amount.is_integer())):
                return cls(amount, unit)
        raise ValueError("write a number of steps, or `2 epochs`, `0.25 epoch`, `10min` or `20 times`")
