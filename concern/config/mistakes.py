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
    """One thing that is wrong in an experiment: its place, its key path, the problem and how to fix it."""

    origin: Origin
    path: KeyPath
    problem: str
    fix: str

    def __str__(self) -> str:
        """Return four lines: the place and the problem, the source line, a caret under it, and the fix."""
        source = self.origin.source
        column = self.origin.column - 1
        start = max(column - SHOWN_COLUMNS // 2, 0) if column >= SHOWN_COLUMNS else 0
        line = source.lines[self.origin.line - 1] if self.origin.line <= len(source.lines) else ""
        gutter = f"{self.origin.line:>5}" if source.path else " " * 5
        heading = ": ".join(part for part in (str(self.origin), ".".join(self.path), self.problem) if part)
        fix = self.fix
        if "\xa0" in line:
            fix += "; this line has a no-break space, so retype its spaces"
        lines = [
            heading,
            f"{gutter} | {line[start : start + SHOWN_COLUMNS + 20]}",
            f"{' ' * len(gutter)} | {' ' * (column - start)}^",
            f"  fix: {fix}",
        ]
        return "\n".join(blank_unprintable(line).rstrip() for line in lines)


def blank_unprintable(text: str) -> str:
    """Return `text` with a space in place of each character that a terminal would not print."""
    return "".join(character if character.isprintable() else " " for character in text)


class ConfigError(InputError):
    """The error that lists every mistake in an experiment, in the order of the files and their lines."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        self.mistakes = sorted(
            mistakes,
            key=lambda mistake: (mistake.origin.source.priority, mistake.origin.line, mistake.origin.column),
        )

    def __str__(self) -> str:
        count = len(self.mistakes)
        tally = "1 mistake" if count == 1 else f"{count} mistakes"
        if count >= limits.MISTAKES:
            tally += ", where the check stops"
        return f"the experiment has {tally}\n\n" + "\n\n".join(map(str, self.mistakes))


class Report:
    """The mistakes and warnings that the stages have found in an experiment so far."""

    def __init__(self) -> None:
        # The keys are the place and the problem, so that a repeated mistake is listed once.
        self.mistakes: dict[tuple[Origin, str], Mistake] = {}
        self.warnings: dict[tuple[Origin, str], Mistake] = {}
        self.failure_count = 0  # This counts every mistake, repeats included.
        self.is_incomplete = False  # If a file could not be read, whatever seems to be missing may be in it.

    def add(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        """Record a mistake, and return the `Broken` node that takes the wrong value's place.

        ConfigError is raised at once if the mistakes have reached their limit.
        """
        self.failure_count += 1
        self.mistakes.setdefault((origin, problem), Mistake(origin, path, problem, fix))
        if len(self.mistakes) >= limits.MISTAKES or self.failure_count >= 10 * limits.MISTAKES:
            raise self.error()
        return Broken(origin)

    def add_missing(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        """Record that something is missing, and return the `Broken` node that takes its place.

        If a file could not be read, the failure is counted but not listed, since that file may hold what is
        missing.
        """
        if self.is_incomplete:
            self.failure_count += 1
            return Broken(origin)
        return self.add(origin, path, problem, fix)

    def warn(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> None:
        """Record a warning, which does not fail the check."""
        self.warnings.setdefault((origin, problem), Mistake(origin, path, problem, fix))

    def past_limit(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> ConfigError:
        """Record that a size limit is passed, and return the error with which to stop at once."""
        self.add(origin, path[:8], problem, fix)
        return self.error()

    def error(self) -> ConfigError:
        """Return a ConfigError that lists all the mistakes so far."""
        return ConfigError(list(self.mistakes.values()))

    @contextmanager
    def discarding_mistakes(self) -> Iterator[None]:
        """Forget, at the end of the block, the mistakes that were added within it."""
        mistakes = dict(self.mistakes)
        failure_count = self.failure_count
        yield
        self.mistakes = mistakes
        self.failure_count = failure_count


class Budget:
    """A count of the values that one stage has visited, which enforces the limits on size and depth."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.value_count = 0

    def spend(self, origin: Origin, depth: int, path: KeyPath = (), values: int = 1) -> None:
        """Count `values` more values at `depth`, and raise ConfigError if a limit is passed."""
        self.value_count += values
        if depth > limits.NESTING:
            problem = f"values nest or refer to each other more than {limits.NESTING} deep"
            raise self.report.past_limit(origin, path, problem, "flatten them")
        if self.value_count > limits.VALUES:
            problem = f"the experiment expands to more than {limits.VALUES:,} values"
            fix = "keep bulk data in a file of its own, and look for aliases or references that multiply"
            raise self.report.past_limit(origin, path, problem, fix)
