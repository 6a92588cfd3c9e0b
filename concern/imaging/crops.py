"""A region's pixels, straightened for a recogniser."""

import cv2
import numpy as np
from numpy.polynomial import Polynomial

from concern.imaging.geometry import area, clockwise

STRAIGHT = 0.75  # an outline that fills this much of its rectangle has no bend to undo
STUBBY = 3  # nor has one whose length is under this many thicknesses
OUTLINE_POINTS, SPINE_POINTS = 64, 32
LARGEST_REMAP = 32_766  # OpenCV's limit on a side


def straightened(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """At the image's own resolution. Four points are corners, clockwise from the top left."""
    outline = np.asarray(points, np.float32)
    if len(outline) != 4:
        rectangle = clockwise(cv2.boxPoints(cv2.minAreaRect(outline))[None])[0]
        if area(outline) < STRAIGHT * area(rectangle) and (spine := spine_of(outline)) is not None:
            return unrolled(image, outline, spine)
        outline = rectangle
    top, right, bottom, left = np.linalg.norm(np.roll(outline, -1, axis=0) - outline, axis=1)
    width, height = max(round(max(top, bottom)), 1), max(round(max(left, right)), 1)
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    # Points are at pixels' corners, and OpenCV's at their centres.
    matrix = cv2.getPerspectiveTransform(corners - 0.5, outline - 0.5)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def spine_of(outline: np.ndarray) -> np.ndarray | None:
    """Points a pixel apart along the middle of a band, from left to right and on past both its ends."""
    ring = spaced(np.concatenate([outline, outline[:1]]), OUTLINE_POINTS + 1)[:-1] @ (1, 1j)
    # The band's ends are the two points between which the ring's two ways round stay closest together.
    start, steps = np.arange(OUTLINE_POINTS)[:, None, None], np.arange(1, OUTLINE_POINTS)[:, None]
    along, places = np.linspace(0, 1, SPINE_POINTS), np.arange(OUTLINE_POINTS)
    one, other = (
        np.interp(start + way * along, places, ring, period=OUTLINE_POINTS).reshape(-1, SPINE_POINTS)
        for way in (steps, steps - OUTLINE_POINTS)
    )
    best = np.square(np.abs(one - other)).sum(axis=1).argmin()
    middle = (one[best] + other[best]) / 2
    length = np.abs(np.diff(middle)).sum()
    thickness = area(outline) / max(length, 1)
    if length < STUBBY * thickness or thickness < 1:
        return None
    if middle[0].real > middle[-1].real:
        middle = middle[::-1]
    # Near an end, the middle may veer into a corner.
    inner = np.abs(along - 0.5) < 0.5 - 0.75 * thickness / length
    degree = min(int(length / thickness / 2) + 2, 7)
    fits = (Polynomial.fit(along[inner], part[inner], degree) for part in (middle.real, middle.imag))
    curve = np.stack([fit.linspace(4 * SPINE_POINTS)[1] for fit in fits], axis=1)
    reach = 2 * thickness + length / SPINE_POINTS
    before, after = (end + reach * unit(end - near) for end, near in (curve[:2], curve[:-3:-1]))
    spine = np.vstack([before, curve, after])
    return spaced(spine, min(round(distances_along(spine)[-1]) + 1, LARGEST_REMAP))


def unrolled(image: np.ndarray, outline: np.ndarray, spine: np.ndarray) -> np.ndarray:
    """Each column is taken at right angles to the spine."""
    downwards = unit(np.gradient(spine, axis=0)) @ [[0, 1], [-1, 0]]
    edge = spaced(np.concatenate([outline, outline[:1]]), 4 * OUTLINE_POINTS)
    columns = np.array([np.square(spine - point).sum(axis=1).argmin() for point in edge])
    rows = ((edge - spine[columns]) * downwards[columns]).sum(axis=1)
    kept = slice(columns.min(), columns.max() + 1)
    offsets = np.arange(rows.min(), rows.max() + 0.5)[:, None, None]
    sources = (spine[kept] + offsets * downwards[kept] - 0.5).astype(np.float32)
    return cv2.remap(image, sources[..., 0], sources[..., 1], cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)


def spaced(path: np.ndarray, count: int) -> np.ndarray:
    """`count` points at equal steps along a path."""
    distances = distances_along(path)
    wanted = np.linspace(0, distances[-1], count)
    return np.stack([np.interp(wanted, distances, axis) for axis in path.T], axis=1)


def distances_along(path: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum()])


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)
