"""Drawing line charts as SVG, which needs no script and stays sharp."""

import math
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from typing import TypeVar

import numpy as np

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 54, 22, 10, 26  # These are the margins around the plot area, in pixels.
X_PIXELS, Y_PIXELS = (LEFT, WIDTH - RIGHT), (HEIGHT - BOTTOM, TOP)
MAX_POINTS = 400
SPARE_POINTS = 1000  # A curve that is being read gains this many points before it is thinned again.
MAX_DOTS = 40
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2")
LOG_RANGE = 30  # Values that span this factor get a logarithmic axis.
MAX_PLOTTED_VALUE = 1e100  # Larger values are clipped to this, so that differences between them stay finite.

Key = TypeVar("Key")
Curve = list[tuple[int, float]]  # Each point is a step and its value.


def thin_curve(curve: Curve, max_points: int = MAX_POINTS) -> np.ndarray:
    """Return a curve as an array of (step, value) rows, downsampled to about `max_points` if it has more.

    The range of steps is cut into equal segments, and the lowest and highest point of each are kept, so that
    spikes stay visible. The first and last points are kept too. The result is sorted by step.
    """
    points = np.array(curve, dtype=np.float64).clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE)
    points = points[points[:, 0].argsort(kind="stable")]
    if len(points) <= max_points:
        return points
    steps, values = points.T
    edges = np.linspace(steps[0], steps[-1], max_points // 2)[1:-1]
    segments = edges.searchsorted(steps)
    order = np.lexsort((values, segments))
    starts = np.flatnonzero(np.diff(segments, prepend=-1))
    # The item before a segment's lowest point is the previous segment's highest, or else the very last item.
    return points[np.unique([0, len(points) - 1, *order[starts], *order[starts - 1]])]


def thin_curves(points: Iterable[tuple[Key, int, float]], max_points: int) -> dict[Key, Curve]:
    """Gather a stream of (curve's key, step, value) into curves of at most `max_points` each.

    The curves are thinned as they grow, so that memory does not depend on the length of the stream.
    """

    def thin(curve: Curve) -> Curve:
        return [(int(step), value) for step, value in thin_curve(curve, max_points).tolist()]

    curves: dict[Key, Curve] = defaultdict(list)
    for key, step, value in points:
        curve = curves[key]
        curve.append((step, value))
        if len(curve) > max_points + SPARE_POINTS:
            curves[key] = thin(curve)
    return {key: thin(curve) for key, curve in curves.items()}


def nice_ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Return about five round, evenly spaced axis ticks from `low` to `high`, at least `min_gap` apart."""
    rough_gap = max((high - low) / 5, min_gap)
    power = 10 ** math.floor(math.log10(rough_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_gap * 0.999)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


class Axis:
    """One axis of a chart, which maps the values from `low` to `high` onto a range of pixels.

    With `has_margin`, the range of values is widened a little, so that no point lies on the edge.
    """

    def __init__(
        self, low: float, high: float, pixels: tuple[int, int], is_log: bool = False, has_margin: bool = True
    ) -> None:
        """Map the values from `low` to `high` onto the range `pixels`, logarithmically if `is_log`.

        `has_margin` widens the range of values a little, so that no point lies on the chart's edge.
        """
        self.pixels = pixels
        self.is_log = is_log
        low, high = self.scale(low), self.scale(high)
        if not has_margin:
            margin = 0.0
        elif high > low:
            margin = max((high - low) * 0.05, abs(high) * 1e-4, 1e-12)
        else:
            margin = abs(high) * 0.1 + 1e-3
        self.low, self.high = low - margin, high + margin

    def scale(self, value: float) -> float:
        """Return the value's base-10 logarithm on a logarithmic axis, and else the value itself."""
        return math.log10(max(value, 1e-300)) if self.is_log else float(value)

    def __call__(self, value: float) -> float:
        """Return the pixel at which a value is drawn. A value outside the axis is put at its edge."""
        fraction = min(max((self.scale(value) - self.low) / (self.high - self.low), 0), 1)
        return round(self.pixels[0] + (self.pixels[1] - self.pixels[0]) * fraction, 1)

    def ticks(self, min_gap: float = 0) -> list[float]:
        """Return the round values at which the axis is labelled: powers of ten, if it is logarithmic.

        On a linear axis, neighbouring values are at least `min_gap` apart.
        """
        if self.is_log:
            return [10.0**power for power in nice_ticks(self.low, self.high, 1)]
        return nice_ticks(self.low, self.high, min_gap)


def spans_decades(low: float, high: float) -> bool:
    """Return whether a range is positive and so wide that it is better drawn on a logarithmic axis."""
    return bool(low > 0 and high > LOG_RANGE * low)


def step_axis(last_step: int) -> Axis:
    """Return a horizontal axis from step 0 to `last_step`."""
    return Axis(0, max(last_step, 1), X_PIXELS, has_margin=False)


def grid_svg(y: Axis) -> str:
    """Return a chart's horizontal grid lines, each labelled with its value on the vertical axis."""
    return "".join(
        f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.5g}</text>'
        for value in y.ticks()
    )


def x_labels_svg(labels: Iterable[tuple[float, str]]) -> str:
    """Return the labels below a chart, given the horizontal pixel and the plain text of each."""
    return "".join(
        f'<text x="{x}" y="{HEIGHT - 8}" text-anchor="middle">{escape(text)}</text>' for x, text in labels
    )


def step_labels_svg(x: Axis) -> str:
    """Return the SVG tick labels of a horizontal axis of training steps."""
    return x_labels_svg((x(step), f"{step:,.0f}") for step in x.ticks(1))


def svg_points(points: np.ndarray, x: Axis, y: Axis) -> str:
    """Convert rows of (step, value) to pixel coordinates, as the `points` attribute of an SVG polyline."""
    return " ".join(f"{x(step)},{y(value)}" for step, value in points)


def figure_html(title: str, parts: Iterable[str], caption: str = "") -> str:
    """Return a chart as an HTML figure, given its SVG `parts`. `title` is text and `caption` is HTML."""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{caption}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def line_chart(
    title: str, curves: dict[str, Curve], colours: dict[str, str], last_step: int, best_step: int | None
) -> str:
    """Return an HTML figure that plots one run's curves against the step, with a legend of their names.

    A dashed line marks `best_step`, the step of the best checkpoint, if given. A short curve has a dot at
    each point, and a long curve only at its end.
    """
    lines = {name: thin_curve(curve) for name, curve in curves.items()}
    values = np.concatenate([points[:, 1] for points in lines.values()])
    # A learning-rate schedule is easier to recognise on a linear axis. The caption marks a logarithmic axis.
    is_learning_rate = "lr" in title.split("/")[-1].split("_")
    is_log = spans_decades(values.min(), values.max()) and not is_learning_rate
    x = step_axis(last_step)
    y = Axis(values.min(), values.max(), Y_PIXELS, is_log)
    parts = [grid_svg(y), step_labels_svg(x)]
    if best_step is not None:
        parts.append(f'<path class="best" d="M{x(best_step)} {TOP}V{HEIGHT - BOTTOM}"/>')
    for name, points in lines.items():
        parts.append(f'<polyline stroke="{colours[name]}" points="{svg_points(points, x, y)}"/>')
        dots = points if len(points) <= MAX_DOTS else points[-1:]
        parts += [
            f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{colours[name]}">'
            f"<title>{escape(name)} at step {step:.0f}: {value:.6g}</title></circle>"
            for step, value in dots
        ]
    legend = "".join(f'<span style="color:{colours[name]}">● {escape(name)}</span>' for name in lines)
    return figure_html(title, parts, (" (log scale)" if is_log else "") + legend)
