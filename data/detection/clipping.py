"""Cutting polygons at the edges of an image. Moving their corners inside would bend tilted text."""

from typing import Any

import numpy as np
import shapely

from data.detection.sample import as_points, polys_of
from data.processes.warp import Warp


def pieces_inside(polygon: np.ndarray, width: float, height: float) -> list[np.ndarray] | None:
    """The parts of a polygon on a canvas. None if it must be cut and cannot be, since it crosses itself."""
    if len(polygon) < 3 or (polygon.min() >= 0 and (polygon <= (width, height)).all()):
        return [polygon]
    shape = shapely.Polygon(polygon)
    if not shape.is_valid:
        return None
    parts = shapely.get_parts(shape.intersection(shapely.box(0, 0, width, height)))
    return [shapely.get_coordinates(part.exterior)[:-1] for part in parts if part.area]


def clipped(polys: list[dict[str, Any]], width: float, height: float) -> list[dict[str, Any]]:
    result = []
    for poly in polys:
        pieces = pieces_inside(as_points(poly["points"]), width, height)
        result += (
            [{**poly, "ignore": True}] if pieces is None else [{**poly, "points": one} for one in pieces]
        )
    return result


def polys_on_image(sample: dict[str, Any]) -> list[dict[str, Any]]:
    """The sample's `polys`, less any parts off its pixels, where a move may bring blank padding into view."""
    polys, image = polys_of(sample), sample["image"]
    if isinstance(image, Warp) or not polys:  # a Warp's were cut before its first move
        return polys
    points, size = np.concatenate([as_points(poly["points"]) for poly in polys]), image.shape[1::-1]
    return polys if points.min() >= 0 and (points <= size).all() else clipped(polys, *size)
