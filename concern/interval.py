"""How often something happens in a run, and spans of time."""

import math
import re
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self

from pydantic_core import core_schema

from concern.errors import InputError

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


@dataclass
class Timetable:
    """Says whether an interval has passed. Except by the clock, the answer depends on the position alone."""

    interval: Interval | None
    total_steps: int | None
    knows_epoch_length: bool
    last: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        unit, amount = (self.interval.unit, self.interval.amount) if self.interval else ("", 0.0)
        if unit == "time" and self.total_steps is None:
            raise InputError(f"`{amount:g} times` needs the run's length; give `train.steps`")
        if unit == "epoch" and amount % 1 and not self.knows_epoch_length:
            raise InputError(f"`{amount:g} epoch` needs the dataset's length; give the interval in steps")

    def due(self, step: int, epochs_before: float, epochs_after: float) -> bool:
        if self.interval is None:
            return False
        amount, unit = self.interval.amount, self.interval.unit
        if unit == "step":
            return step % amount == 0
        if unit == "epoch":
            return math.floor(epochs_after / amount + 1e-9) > math.floor(epochs_before / amount + 1e-9)
        if unit == "time":
            assert self.total_steps
            return step * int(amount) // self.total_steps > (step - 1) * int(amount) // self.total_steps
        return monotonic() - self.last >= amount

    def restart(self) -> None:
        """Call when the work is done, so that work longer than its interval still leaves time to train."""
        self.last = monotonic()
