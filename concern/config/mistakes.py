"""Mistakes in an experiment, gathered so that they can be reported all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from concern.config import limits
from concern.config.nodes import Broken, KeyPath, Origin
from concern.errors import InputError
from concern.masking import mask, mask_source, replace_spans
from concern.secrets import random_spans

SHOWN_COLUMNS = 100
SHOWN_KEYS = 8  # A key path that exceeds a size limit is cut to this many keys.


@dataclass(frozen=True)
class Mistake:
    """One error or warning about an experiment: its location, its key path, the problem and the fix."""

    origin: Origin
    path: KeyPath
    problem: str
    fix: str

    def __str__(self) -> str:
        """Return four lines: the place and the problem, the source line, a caret under it, and the fix."""
        source = self.origin.source
        line = source.lines[self.origin.line - 1] if self.origin.line <= len(source.lines) else ""
        column = self.origin.column - 1
        column += len(mask_line(line[:column])) - len(line[:column])
        line = mask_line(line)
        start = max(column - SHOWN_COLUMNS // 2, 0) if column >= SHOWN_COLUMNS else 0
        gutter = f"{self.origin.line:>5}" if source.path else " " * 5
        heading = ": ".join(part for part in (str(self.origin), ".".join(self.path), self.problem) if part)
        fix = self.fix
        if "\xa0" in line:
            fix += "; this line has a no-break space, so retype its spaces"
        lines = [
            mask(heading),
            f"{gutter} | {line[start : start + SHOWN_COLUMNS + 20]}",
            f"{' ' * len(gutter)} | {' ' * (column - start)}^",
            f"  fix: {mask(fix)}",
        ]
        return "\n".join(blank_unprintable(line).rstrip() for line in lines)


def mask_line(line: str) -> str:
    """Return a line of an experiment file with `***` for its secrets, to quote in an error message.

    Any random-looking text is masked too, since a secret's key may be misspelt.
    """
    line = mask_source(line)
    return replace_spans(line, random_spans(line))


def blank_unprintable(text: str) -> str:
    """Return `text` with each unprintable character replaced by a space."""
    return "".join(character if character.isprintable() else " " for character in text)


class ConfigError(InputError):
    """The error that lists every mistake in an experiment, in the order of the files and their lines."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        """Store an experiment's mistakes, sorted by file, line and column."""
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
    """The mistakes and warnings found in an experiment so far, collected to be shown together."""

    def __init__(self) -> None:
        # The keys are the place and the problem, so that a repeated mistake is listed once.
        self.mistakes: dict[tuple[Origin, str], Mistake] = {}
        self.warnings: dict[tuple[Origin, str], Mistake] = {}
        self.failure_count = 0  # This counts every mistake, repeats included.
        self.is_incomplete = False  # If a file could not be read, whatever seems to be missing may be in it.

    def add(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        """Record a mistake, and return a `Broken` node for the caller to use instead of the wrong value.

        If the number of mistakes has reached its limit, ConfigError is raised immediately.
        """
        self.failure_count += 1
        self.mistakes.setdefault((origin, problem), Mistake(origin, path, problem, fix))
        if len(self.mistakes) >= limits.MISTAKES or self.failure_count >= 10 * limits.MISTAKES:
            raise self.error()
        return Broken(origin)

    def add_missing(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> Broken:
        """Record that something is missing, and return a `Broken` node as its placeholder.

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

    def limit_error(self, origin: Origin, path: KeyPath, problem: str, fix: str) -> ConfigError:
        """Record that a size limit is exceeded, and return a ConfigError for the caller to raise."""
        self.add(origin, path[:SHOWN_KEYS], problem, fix)
        return self.error()

    def error(self) -> ConfigError:
        """Return a ConfigError that lists all the mistakes so far."""
        return ConfigError(list(self.mistakes.values()))

    @contextmanager
    def discarding_mistakes(self) -> Iterator[None]:
        """Forget, at the end of the block, the mistakes that were added within it.

        This lets a caller try something, such as one member of a union type, without reporting a failure.
        """
        mistakes = dict(self.mistakes)
        failure_count = self.failure_count
        yield
        self.mistakes = mistakes
        self.failure_count = failure_count


class Budget:
    """A counter that enforces the limits on an experiment's size and depth, to stop a runaway file."""

    def __init__(self, report: Report) -> None:
        """Start counting an experiment's values. Exceeding a limit is added to `report` as a mistake."""
        self.report = report
        self.value_count = 0

    def spend(self, origin: Origin, depth: int, path: KeyPath = (), values: int = 1) -> None:
        """Add `values` to the count of values, and raise ConfigError if the count or `depth` is too large.

        `origin` and the key path `path` locate the current value for the error message.
        """
        self.value_count += values
        if depth > limits.NESTING:
            problem = f"values nest or refer to each other more than {limits.NESTING} deep"
            raise self.report.limit_error(origin, path, problem, "flatten them")
        if self.value_count > limits.VALUES:
            problem = f"the experiment expands to more than {limits.VALUES:,} values"
            fix = "keep bulk data in a file of its own, and look for aliases or references that multiply"
            raise self.report.limit_error(origin, path, problem, fix)
