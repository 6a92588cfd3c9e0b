"""Joining the parts of one annotation, such as a word on both sides of a lamp post."""

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry


def joined(outlines: list[np.ndarray]) -> np.ndarray:
    """One outline around all the parts, with a bridge over each gap. Unlike a hull, it follows a curve."""
    shapes = [shapely.make_valid(shapely.Polygon(one)).buffer(0) for one in outlines if len(one) >= 3]
    parts = [part for part in shapely.get_parts(shapely.union_all(shapes)) if part.area]
    if not parts:
        return outlines[0]  # the data check tells that it has no area
    whole = parts.pop()
    while parts:
        part = parts.pop(int(np.argmin(shapely.distance(whole, parts))))
        whole = shapely.union_all([whole, part, bridge(whole, part)])
    return shapely.get_coordinates(whole.simplify(1e-6).exterior)[:-1]


def bridge(one: BaseGeometry, other: BaseGeometry) -> BaseGeometry:
    """The hull of the ends that face each other."""
    thickness = max(2 * shape.area / shape.length for shape in (one, other))
    reach = 1.1 * one.distance(other) + thickness  # a buffer's round corners fall a little short
    return shapely.union(one & other.buffer(reach), other & one.buffer(reach)).convex_hull
