"""Polygons, as (n, 2) arrays of x and y, and affine maps, as 3 × 3 matrices."""

import math

import numpy as np
import pyclipper


def area(polygon: np.ndarray) -> float:
    x, y = polygon.T.astype(np.float64)
    return abs(float(x[:-1] @ y[1:] - y[:-1] @ x[1:] + x[-1] * y[0] - y[-1] * x[0])) / 2


def perimeter(polygon: np.ndarray) -> float:
    edges = np.concatenate([polygon[1:], polygon[:1]], dtype=np.float64) - polygon
    return float(np.hypot(edges[:, 0], edges[:, 1]).sum())


def clockwise(boxes: np.ndarray) -> np.ndarray:
    """Each rectangle's corners, clockwise from the top left."""
    which = np.arange(len(boxes))[:, None]
    sides = boxes[which, np.lexsort((boxes[..., 1], boxes[..., 0]))].reshape(-1, 2, 2)  # left, right, left, …
    downwards = np.where((sides[:, :1, 1:] > sides[:, 1:, 1:]), sides[:, ::-1], sides)
    return downwards.reshape(-1, 4, 2)[:, [0, 2, 3, 1]]


def offset(polygon: np.ndarray, distance: float) -> list[np.ndarray]:
    """Grow a polygon with round joins, or shrink it if `distance` is negative. It may vanish or split."""
    clipper = pyclipper.PyclipperOffset()
    clipper.AddPath(polygon.astype(np.int64).tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    return [np.array(ring, dtype=np.int32) for ring in clipper.Execute(distance)]


def shrunk_by(kernel_area: float, kernel_perimeter: float, shrink_ratio: float) -> float:
    """The D by which a shape was shrunk to this kernel, where D = area × (1 − shrink_ratio²) / perimeter.

    A band with square ends, straight or curved, has the area a + pD + 4D² and the perimeter p + 8D, where a
    and p are its kernel's. So D is the root of a quadratic.
    """
    share = 1 - shrink_ratio**2
    squared, linear = 4 * (2 - share), (1 - share) * kernel_perimeter
    return (math.sqrt(linear**2 + 4 * squared * share * kernel_area) - linear) / (2 * squared)


def distance_to_outline(polygon: np.ndarray, xs: range, ys: range, reach: float = 1e9) -> np.ndarray:
    """The distance from each pixel of `ys` × `xs` to the nearest edge. Past `reach` it may be too large."""
    nearest = np.full((len(ys), len(xs)), np.inf, dtype=np.float32)
    corners = polygon.tolist()
    columns, rows = (
        np.arange(xs.start, xs.stop, dtype=np.float32),
        np.arange(ys.start, ys.stop, dtype=np.float32),
    )
    for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
        across, down = near(x0, x1, reach, xs.start), near(y0, y1, reach, ys.start)
        dx, dy, px, py = x1 - x0, y1 - y0, columns[across] - x0, rows[down, None] - y0
        squared_length = max(dx * dx + dy * dy, 1e-12)
        along = px * (dx / squared_length) + py * (dy / squared_length)
        np.minimum(np.maximum(along, 0, out=along), 1, out=along)
        off_x = along * dx
        np.square(np.subtract(px, off_x, out=off_x), out=off_x)
        along *= dy
        off_x += np.square(np.subtract(py, along, out=along), out=along)
        box = nearest[down, across]
        np.minimum(box, off_x, out=box)
    return np.sqrt(nearest, out=nearest)


def near(one: float, other: float, reach: float, first: int) -> slice:
    """The places within reach of a span, on an axis that starts at `first`."""
    return slice(
        max(int(min(one, other) - reach) - 1 - first, 0), max(int(max(one, other) + reach) + 2 - first, 0)
    )


def transform(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], dtype=np.float64)


def scaling(x: float, y: float) -> np.ndarray:
    return np.array([[x, 0, 0], [0, y, 0], [0, 0, 1]], dtype=np.float64)


def rotation(degrees: float) -> np.ndarray:
    """Clockwise on the screen, where y points down."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def shearing(degrees: float) -> np.ndarray:
    return np.array([[1, -np.tan(np.radians(degrees)), 0], [0, 1, 0], [0, 0, 1]])
