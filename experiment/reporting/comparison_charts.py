"""Drawing the charts of a comparison, each of which shows many runs at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from experiment.reporting.charts import (
    MAX_PLOTTED_VALUE,
    X_PIXELS,
    Y_PIXELS,
    Axis,
    Curve,
    figure_html,
    grid_svg,
    spans_decades,
    step_axis,
    step_labels_svg,
    svg_points,
    thin_curve,
    x_labels_svg,
)
from experiment.run.metrics import is_number

MAX_POINTS_PER_CHART = 20_000  # The curves of one chart are downsampled to about this many points in total.
OUTLIER_DISTANCE = 4  # A value this many interquartile ranges beyond the quartiles is an outlier.
LABEL_CHARACTERS = 54  # This many characters fit below a chart.


@dataclass(frozen=True, eq=False)
class RunStyle:
    """How one run is drawn in every chart of a comparison."""

    tooltip: str
    colour: str
    is_bold: bool

    def wrap(self, shapes: str) -> str:
        """Return SVG shapes in a group that gives them this run's colour, weight and tooltip."""
        css_class = "run strong" if self.is_bold else "run"
        title = f"<title>{escape(self.tooltip)}</title>"
        return f'<g class="{css_class}" style="--colour:{self.colour}">{title}{shapes}</g>'


def value_axis(values: np.ndarray, required_values: np.ndarray) -> tuple[Axis, str]:
    """Return a vertical axis for these values, and a caption that notes a log scale or clipped outliers.

    The axis's range excludes outliers, which would flatten the other values. It always covers the
    `required_values`, such as the best run's scores.
    """
    lower_quartile, upper_quartile = np.percentile(values, [25, 75])
    outlier_distance = OUTLIER_DISTANCE * (upper_quartile - lower_quartile)
    typical_values = values
    if outlier_distance:
        typical_values = values[
            (values >= lower_quartile - outlier_distance) & (values <= upper_quartile + outlier_distance)
        ]
    covered_values = np.concatenate([typical_values, required_values])
    low, high = covered_values.min(), covered_values.max()
    # A logarithm would squeeze values that crowd at the top, as accuracies do.
    is_log = spans_decades(low, high) and bool(np.median(values) < high / 3)
    remarks = ["log y"] if is_log else []
    if values.min() < low or values.max() > high:
        remarks.append("outliers at the edge")
    caption = f" ({', '.join(remarks)})" if remarks else ""
    return Axis(low, high, Y_PIXELS, is_log), caption


def points_per_curve(run_count: int) -> int:
    """Return the most points that a curve gets in a chart of this many runs."""
    return min(max(MAX_POINTS_PER_CHART // run_count, 10), 200)


def curves_chart(title: str, curves: dict[RunStyle, Curve]) -> str:
    """Return an HTML figure with a curve for each run. The first curve is drawn on top, and never clipped."""
    max_points = points_per_curve(len(curves))
    lines = {style: thin_curve(curve, max_points) for style, curve in curves.items()}
    all_points = np.concatenate(list(lines.values()))
    x = step_axis(int(all_points[:, 0].max()))
    first_line = next(iter(lines.values()))
    y, caption = value_axis(all_points[:, 1], required_values=first_line[:, 1])
    parts = [grid_svg(y), step_labels_svg(x)]
    for style, points in reversed(lines.items()):
        end = f'<circle cx="{x(points[-1, 0])}" cy="{y(points[-1, 1])}" r="1.6"/>'
        parts.append(style.wrap(f'<polyline points="{svg_points(points, x, y)}"/>{end}'))
    return figure_html(title, parts, caption)


def scatter_chart(
    title: str, styles: Sequence[RunStyle], settings: Sequence[Any], scores: Sequence[float]
) -> str:
    """Return an HTML scatter plot of the runs' scores against their values of one setting.

    `styles`, `settings` and `scores` have one item per run. A setting's value is a number or a string. The
    first run's dot is drawn on top.
    """
    values = np.array(scores, dtype=np.float64).clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE)
    y, caption = value_axis(values, values[:1])
    pixels, labels = place_numbers(settings) if all(map(is_number, settings)) else place_categories(settings)
    dots = [
        style.wrap(f'<circle cx="{pixel}" cy="{y(value)}" r="3.5"/>')
        for style, pixel, value in zip(styles, pixels, values, strict=True)
    ]
    return figure_html(title, [grid_svg(y), x_labels_svg(labels), *reversed(dots)], caption)


def place_numbers(values: Sequence[float]) -> tuple[list[float], list[tuple[float, str]]]:
    """Lay out numbers on a scatter plot's x axis. Return each number's pixel, and the (pixel, text) ticks."""
    low, high = min(values), max(values)
    x = Axis(low, high, X_PIXELS, spans_decades(low, high))
    min_gap = 1 if all(isinstance(value, int) for value in values) else 0
    return [x(value) for value in values], [(x(tick), f"{tick:.5g}") for tick in x.ticks(min_gap)]


def place_categories(values: Sequence[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """Lay out categories on a scatter plot's x axis. Return each value's pixel, and the (pixel, text) ticks.

    Each distinct value gets a column. Equal values are jittered within their column, so that their dots do
    not hide each other.
    """
    categories = sorted(set(values), key=lambda value: (not is_number(value), value))
    columns = {category: column for column, category in enumerate(categories)}
    x = Axis(-0.5, len(categories) - 0.5, X_PIXELS, has_margin=False)
    pixels = []
    for index, value in enumerate(values):
        jitter = ((index * 0.618 + 0.5) % 1 - 0.5) * 0.4  # Steps of the golden ratio spread evenly.
        pixels.append(x(columns[value] + jitter))
    max_characters = LABEL_CHARACTERS // len(categories)
    if max_characters < 2:  # No label fits, but the tooltips have the values.
        return pixels, []
    texts = [
        text if len(text) <= max_characters else text[: max_characters - 1] + "…"
        for text in map(str, categories)
    ]
    return pixels, [(x(column), text) for column, text in enumerate(texts)]
