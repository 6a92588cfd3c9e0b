"""Formatting numbers and tables for the terminal."""

from collections.abc import Mapping, Sequence

# Each unit has its name, its length in seconds, and the number of seconds below which it is used.
TIME_UNITS = (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172800))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows of cells as a text table. The first column is left-aligned, and the rest right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def format_score(value: float | None) -> str:
    """Return a score as text with four decimals, or with an exponent if it is very large or very small."""
    if value is None:  # labrig's JSON files store NaN and infinity as null.
        return "not finite"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def format_duration(seconds: float) -> str:
    """Return a time with three significant digits in a fitting unit, such as `12.5 ms` or `3 h`."""
    for unit, unit_seconds, limit in TIME_UNITS:
        if seconds < limit:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds / 86400:.3g} days"


def format_metrics(values: Mapping[str, float]) -> str:
    """Return names and values on one line, as in `loss 0.2500  lr 0.1000`."""
    return "  ".join(f"{name} {format_score(value)}" for name, value in values.items())


def score_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Return a table of scores as text, with a row for each loader and a column for each metric."""
    names = list(dict.fromkeys(name for metrics in scores.values() for name in metrics))
    rows = [["", *names]]
    for loader, metrics in scores.items():
        rows.append([loader, *(format_score(metrics[name]) if name in metrics else "" for name in names)])
    return table(rows)
