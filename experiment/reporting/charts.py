"""Line charts as SVG, which needs no script and stays sharp."""

import math
from html import escape

import numpy as np

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 54, 16, 10, 26
MOST_POINTS = 400
MOST_DOTS = 40
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2")
LOG_RANGE = 30  # values that span this factor get a logarithmic axis
LARGEST = 1e100

Curve = list[tuple[int, float]]


def thinned(curve: Curve) -> np.ndarray:
    """The lowest and highest point of each stretch, so that a spike stays in sight."""
    points = np.array(curve, dtype=np.float64).clip(-LARGEST, LARGEST)
    if len(points) <= MOST_POINTS:
        return points
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), MOST_POINTS // 2):
        kept |= {stretch[points[stretch, 1].argmin()], stretch[points[stretch, 1].argmax()]}
    return points[sorted(kept)]


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers within a range."""
    rough = max((high - low) / 5, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def chart(
    title: str, curves: dict[str, Curve], colours: dict[str, str], last_step: int, best: int | None
) -> str:
    lines = {name: thinned(curve) for name, curve in curves.items()}
    values = np.concatenate([points[:, 1] for points in lines.values()])
    is_log = (
        values.min() > 0
        and values.max() > LOG_RANGE * values.min()
        and "lr" not in title.split("/")[-1].split("_")
    )
    scaled = np.log10 if is_log else float
    low, high = scaled(values.min()), scaled(values.max())
    margin = max((high - low) * 0.05, abs(high) * 1e-4, 1e-12) if high > low else abs(high) * 0.1 + 1e-3
    low, high = low - margin, high + margin

    def x(step: float) -> str:
        return f"{LEFT + (WIDTH - LEFT - RIGHT) * step / max(last_step, 1):.1f}"

    def y(value: float) -> str:
        return f"{HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (scaled(value) - low) / (high - low):.1f}"

    parts = []
    grid_values = [10.0**power for power in ticks(low, high, 1)] if is_log else ticks(low, high)
    for value in grid_values:
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.5g}</text>')
    for step in ticks(0, max(last_step, 1), 1):
        parts.append(f'<text x="{x(step)}" y="{HEIGHT - 8}" text-anchor="middle">{step:,.0f}</text>')
    if best is not None:
        parts.append(f'<path class="best" d="M{x(best)} {TOP}V{HEIGHT - BOTTOM}"/>')
    for name, points in lines.items():
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        parts.append(f'<polyline stroke="{colours[name]}" points="{path}"/>')
        dots = points if len(points) <= MOST_DOTS else points[-1:]
        parts += [
            f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{colours[name]}">'
            f"<title>{escape(name)} at step {step:.0f}: {value:.6g}</title></circle>"
            for step, value in dots
        ]
    legend = "".join(f'<span style="color:{colours[name]}">● {escape(name)}</span>' for name in lines)
    scale_note = " (log scale)" if is_log else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{scale_note}{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )
