"""Charts of many runs at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from experiment.reporting.charts import (
    ACROSS,
    LARGEST,
    UPWARD,
    Axis,
    Curve,
    framed,
    grid,
    labels_below,
    path_through,
    spans_decades,
    step_axis,
    step_labels,
    thinned,
)
from experiment.run.metrics import is_number

MOST_POINTS = 20_000  # in one chart, of all its curves
FENCE = 4  # a value this many interquartile ranges out would flatten the rest
LABEL_CHARACTERS = 54  # that fit below a chart


@dataclass(frozen=True, eq=False)
class Style:
    """How one run is drawn."""

    tooltip: str
    colour: str
    is_strong: bool

    def around(self, shapes: str) -> str:
        kind = "run strong" if self.is_strong else "run"
        title = f"<title>{escape(self.tooltip)}</title>"
        return f'<g class="{kind}" style="--colour:{self.colour}">{title}{shapes}</g>'


def value_axis(values: np.ndarray, kept: np.ndarray) -> tuple[Axis, str]:
    """It leaves out values far from the others, except for those `kept`. Returns a caption too."""
    first, third = np.percentile(values, [25, 75])
    reach = FENCE * (third - first)
    near = values[(values >= first - reach) & (values <= third + reach)] if reach else values
    shown = np.concatenate([near, kept])
    low, high = shown.min(), shown.max()
    # A logarithm would squeeze values that crowd at the top, as accuracies do.
    is_log = spans_decades(low, high) and bool(np.median(values) < high / 3)
    remarks = ["log y"] if is_log else []
    if values.min() < low or values.max() > high:
        remarks.append("outliers at the edge")
    return Axis(low, high, UPWARD, is_log), f" ({', '.join(remarks)})" if remarks else ""


def curves_chart(title: str, curves: dict[Style, Curve]) -> str:
    """The first curve lies on top."""
    most = min(max(MOST_POINTS // len(curves), 10), 200)
    lines = {style: thinned(curve, most) for style, curve in curves.items()}
    every = np.concatenate(list(lines.values()))
    x = step_axis(int(every[:, 0].max()))
    y, caption = value_axis(every[:, 1], next(iter(lines.values()))[:, 1])
    parts = [grid(y), step_labels(x)]
    for style, points in reversed(lines.items()):
        end = f'<circle cx="{x(points[-1, 0])}" cy="{y(points[-1, 1])}" r="1.6"/>'
        parts.append(style.around(f'<polyline points="{path_through(points, x, y)}"/>{end}'))
    return framed(title, parts, caption)


def scatter_chart(
    title: str, styles: Sequence[Style], settings: Sequence[Any], scores: Sequence[float]
) -> str:
    """A dot for each run, of which the first lies on top. A setting is a number or text."""
    values = np.array(scores, dtype=np.float64).clip(-LARGEST, LARGEST)
    y, caption = value_axis(values, values[:1])
    places, labels = by_number(settings) if all(map(is_number, settings)) else by_level(settings)
    dots = [
        style.around(f'<circle cx="{place}" cy="{y(value)}" r="3.5"/>')
        for style, place, value in zip(styles, places, values, strict=True)
    ]
    return framed(title, [grid(y), labels_below(labels), *reversed(dots)], caption)


def by_number(settings: Sequence[float]) -> tuple[list[float], list[tuple[float, str]]]:
    low, high = min(settings), max(settings)
    x = Axis(low, high, ACROSS, spans_decades(low, high))
    least_gap = 1 if all(isinstance(one, int) for one in settings) else 0
    return list(map(x, settings)), [(x(one), f"{one:.5g}") for one in x.ticks(least_gap)]


def by_level(settings: Sequence[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """The dots of one value are spread out, so that they do not hide each other."""
    levels = sorted(set(settings), key=lambda one: (not is_number(one), one))
    index = {level: number for number, level in enumerate(levels)}
    x = Axis(-0.5, len(levels) - 0.5, ACROSS, has_margin=False)
    places = [x(index[one] + ((run * 0.618 + 0.5) % 1 - 0.5) * 0.4) for run, one in enumerate(settings)]
    room = LABEL_CHARACTERS // len(levels)
    if room < 2:  # the tooltips have them
        return places, []
    texts = [text if len(text) <= room else text[: room - 1] + "…" for text in map(str, levels)]
    return places, [(x(number), text) for number, text in enumerate(texts)]
