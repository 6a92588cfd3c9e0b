"""Formatting numbers and tables for the terminal."""

from collections.abc import Mapping, Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def figure(value: float | None) -> str:
    if value is None:  # our JSON files store NaN and infinity as null
        return "not finite"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def format_metrics(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {figure(value)}" for name, value in values.items())


def score_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    names = list(dict.fromkeys(name for metrics in scores.values() for name in metrics))
    rows = [
        [loader, *(figure(one[name]) if name in one else "" for name in names)]
        for loader, one in scores.items()
    ]
    return table([["", *names], *rows])
