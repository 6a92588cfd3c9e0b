"""Joining the parts of one annotation, such as a word on both sides of a lamp post."""

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry


def join_outlines(outlines: list[np.ndarray]) -> np.ndarray:
    """Return one outline around all of `outlines`, with a bridge over each gap between them.

    Unlike their convex hull, the result follows curved text.
    """
    shapes = [
        shapely.make_valid(shapely.Polygon(outline)).buffer(0) for outline in outlines if len(outline) >= 3
    ]
    parts = [part for part in shapely.get_parts(shapely.union_all(shapes)) if part.area]
    if not parts:
        return outlines[0]  # `labrig check --data` reports that this outline has no area.
    whole = parts.pop()
    while parts:
        nearest_part = parts.pop(int(np.argmin(shapely.distance(whole, parts))))
        whole = shapely.union_all([whole, nearest_part, bridge_between(whole, nearest_part)])
    return shapely.get_coordinates(whole.simplify(1e-6).exterior)[:-1]


def bridge_between(first: BaseGeometry, second: BaseGeometry) -> BaseGeometry:
    """Return a shape that spans the gap between two shapes: the convex hull of their facing ends."""
    thickness = max(2 * shape.area / shape.length for shape in (first, second))
    # The extra 10% is needed because `buffer` approximates round corners from the inside.
    reach = 1.1 * first.distance(second) + thickness
    return shapely.union(first & second.buffer(reach), second & first.buffer(reach)).convex_hull
