"""Line charts as SVG, which needs no script and stays sharp."""

import math
from collections.abc import Iterable
from html import escape

import numpy as np

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 54, 22, 10, 26
ACROSS, UPWARD = (LEFT, WIDTH - RIGHT), (HEIGHT - BOTTOM, TOP)
MOST_POINTS = 400
MOST_DOTS = 40
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2")
LOG_RANGE = 30  # values that span this factor get a logarithmic axis
LARGEST = 1e100

Curve = list[tuple[int, float]]


def thinned(curve: Curve, most: int = MOST_POINTS) -> np.ndarray:
    """The lowest and highest point of each stretch, so that a spike stays in sight."""
    points = np.array(curve, dtype=np.float64).clip(-LARGEST, LARGEST)
    if len(points) <= most:
        return points
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), most // 2):
        kept |= {stretch[points[stretch, 1].argmin()], stretch[points[stretch, 1].argmax()]}
    return points[sorted(kept)]


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers within a range."""
    rough = max((high - low) / 5, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


class Axis:
    """Gives the place of a value between two pixels. One outside its range is put at the edge."""

    def __init__(
        self, low: float, high: float, pixels: tuple[int, int], is_log: bool = False, has_margin: bool = True
    ) -> None:
        self.pixels, self.is_log = pixels, is_log
        low, high = self.scaled(low), self.scaled(high)
        margin = max((high - low) * 0.05, abs(high) * 1e-4, 1e-12) if high > low else abs(high) * 0.1 + 1e-3
        self.low, self.high = low - margin * has_margin, high + margin * has_margin

    def scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self.is_log else float(value)

    def __call__(self, value: float) -> float:
        share = min(max((self.scaled(value) - self.low) / (self.high - self.low), 0), 1)
        return round(self.pixels[0] + (self.pixels[1] - self.pixels[0]) * share, 1)

    def ticks(self, least_gap: float = 0) -> list[float]:
        if self.is_log:
            return [10.0**power for power in ticks(self.low, self.high, 1)]
        return ticks(self.low, self.high, least_gap)


def spans_decades(low: float, high: float) -> bool:
    return bool(low > 0 and high > LOG_RANGE * low)


def step_axis(last_step: int) -> Axis:
    return Axis(0, max(last_step, 1), ACROSS, has_margin=False)


def grid(y: Axis) -> str:
    return "".join(
        f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.5g}</text>'
        for value in y.ticks()
    )


def labels_below(labels: Iterable[tuple[float, str]]) -> str:
    return "".join(
        f'<text x="{x}" y="{HEIGHT - 8}" text-anchor="middle">{escape(one)}</text>' for x, one in labels
    )


def step_labels(x: Axis) -> str:
    return labels_below((x(step), f"{step:,.0f}") for step in x.ticks(1))


def path_through(points: np.ndarray, x: Axis, y: Axis) -> str:
    return " ".join(f"{x(step)},{y(value)}" for step, value in points)


def framed(title: str, parts: Iterable[str], caption: str = "") -> str:
    """`caption` and the parts are HTML."""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{caption}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def chart(
    title: str, curves: dict[str, Curve], colours: dict[str, str], last_step: int, best: int | None
) -> str:
    lines = {name: thinned(curve) for name, curve in curves.items()}
    values = np.concatenate([points[:, 1] for points in lines.values()])
    is_log = spans_decades(values.min(), values.max()) and "lr" not in title.split("/")[-1].split("_")
    x, y = step_axis(last_step), Axis(values.min(), values.max(), UPWARD, is_log)
    parts = [grid(y), step_labels(x)]
    if best is not None:
        parts.append(f'<path class="best" d="M{x(best)} {TOP}V{HEIGHT - BOTTOM}"/>')
    for name, points in lines.items():
        parts.append(f'<polyline stroke="{colours[name]}" points="{path_through(points, x, y)}"/>')
        dots = points if len(points) <= MOST_DOTS else points[-1:]
        parts += [
            f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{colours[name]}">'
            f"<title>{escape(name)} at step {step:.0f}: {value:.6g}</title></circle>"
            for step, value in dots
        ]
    legend = "".join(f'<span style="color:{colours[name]}">● {escape(name)}</span>' for name in lines)
    return framed(title, parts, (" (log scale)" if is_log else "") + legend)
