"""Mistakes in an experiment, gathered so that they can be reported all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from concern.config import limits
from concern.config.nodes import Broken, KeyPath, Origin
from concern.errors import InputError

SHOWN_COLUMNS = 100


@dataclass(frozen=True)
class Mistake:
    origin: Origin
    path: KeyPath
    problem: str
    fix: str

    def __str__(self) -> str:
        """Four lines: the place and the problem, the source line, a caret and the fix."""
        source, column = self.origin.source, self.origin.column - 1
        start = max(column - SHOWN_COLUMNS // 2, 0) if column >= SHOWN_COLUMNS else 0
        line = source.lines[self.origin.line - 1] if self.origin.line <= len(source.lines) else ""
        gutter = f"{self.origin.line:>5}" if source.path else " " * 5
        heading = ": ".join(filter(None, [str(self.origin), ".".join(self.path), self.problem]))
        fix = self.fix
        if "\xa0" in line:
            fix += "; this line has a no-break space, so retype its spaces"
        lines = [
            heading,
            f"{gutter} | {line[start : start + SHOWN_COLUMNS + 20]}",
            f"{' ' * len(gutter)} | {' ' * (column - start)}^",
            f"  fix: {fix}",
        ]
        return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)


class ConfigError(InputError):
    """Every mistake that was found in an experiment."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        self.mistakes = sorted(
            mistakes, key=lambda one: (one.origin.source.rank, one.origin.line, one.origin.column)
        )

    def __str__(self) -> str:
        count = len(self.mistakes)
        tally = "1 mistake" if count == 1 else f"{count} mistakes"
        if count >= limits.MISTAKES:
            tally += ", where the check stops"
        return f"the experiment has {tally}\n\n" + "\n\n".join(map(str, self.mistakes))


class Report:
    def __init__(self) -> None:
        self.mistakes: dict[tuple[Origin, str], Mistake] = {}  # keyed so that a repeat is listed once
        self.warnings: dict[tuple[Origin, str], Mistake] = {}
        self.failures = 0  # counts every mistake, repeats included
        self.incomplete = False  # a file could not be read, so whatever seems to be missing may be in it

    def add(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        self.failures += 1
        self.mistakes.setdefault((origin, problem), Mistake(origin, path, problem, fix))
        if len(self.mistakes) >= limits.MISTAKES or self.failures >= 10 * limits.MISTAKES:
            raise self.error()
        return Broken(origin)

    def missing(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        if self.incomplete:
            self.failures += 1
            return Broken(origin)
        return self.add(origin, path, problem, fix)

    def warn(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> None:
        self.warnings.setdefault((origin, problem), Mistake(origin, path, problem, fix))

    def past_limit(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> ConfigError:
        """The error to raise when going on would take too long."""
        self.add(origin, path[:8], problem, fix)
        return self.error()

    def error(self) -> ConfigError:
        return ConfigError(list(self.mistakes.values()))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Forget the mistakes that are added inside."""
        mistakes, failures = dict(self.mistakes), self.failures
        yield
        self.mistakes, self.failures = mistakes, failures


class Budget:
    """Counts the values that one stage visits, and refuses more, or deeper, than the limits."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.values = 0

    def spend(self, origin: Origin, depth: int, path: KeyPath = (), values: int = 1) -> None:
        self.values += values
        if depth > limits.NESTING:
            problem = f"values nest or refer to each other more than {limits.NESTING} deep"
            raise self.report.past_limit(origin, path, problem, "flatten them")
        if self.values > limits.VALUES:
            problem = f"the experiment expands to more than {limits.VALUES:,} values"
            fix = "keep bulk data in a file of its own, and look for aliases or references that multiply"
            raise self.report.past_limit(origin, path, problem, fix)
