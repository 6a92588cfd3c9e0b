"""Clipping polygons at the edges of an image. Clamping their corners instead would distort tilted text."""

import numpy as np

from concern.roles import Sample
from data.detection.sample import Poly, as_points, polys_of
from data.processes.warp import Warp


def clip_polygon(polygon: np.ndarray, width: float, height: float) -> list[np.ndarray] | None:
    """Return the parts of a polygon that lie inside an image of this size. There may be none or several.

    Return None if the polygon extends beyond the image but cannot be clipped, because it intersects itself.
    """
    if len(polygon) < 3 or (polygon.min() >= 0 and (polygon <= (width, height)).all()):
        return [polygon]
    import shapely  # Prediction clips nothing, and should not wait for this import.

    shape = shapely.Polygon(polygon)
    if not shape.is_valid:
        return None
    parts = shapely.get_parts(shape.intersection(shapely.box(0, 0, width, height)))
    return [shapely.get_coordinates(part.exterior)[:-1] for part in parts if part.area]


def clip_polys(polys: list[Poly], width: float, height: float) -> list[Poly]:
    """Return `polys`, a sample's polygon labels, clipped to an image of this size.

    A polygon that cannot be clipped, because it intersects itself, is kept whole and marked `ignore`.
    """
    clipped_polys = []
    for poly in polys:
        parts = clip_polygon(as_points(poly["points"]), width, height)
        if parts is None:
            clipped_polys.append({**poly, "ignore": True})
        else:
            clipped_polys += [{**poly, "points": part} for part in parts]
    return clipped_polys


def polys_on_image(sample: Sample) -> list[Poly]:
    """Return the sample's polygon labels, `polys`, clipped to its image.

    Otherwise a later shift or rotation could bring the parts outside the image into view, where they would
    label blank padding.
    """
    polys = polys_of(sample)
    image = sample["image"]
    # A Warp is an image with pending transforms. Its polygons were clipped before the first transform.
    if isinstance(image, Warp) or not polys:
        return polys
    height, width = image.shape[:2]
    points = np.concatenate([as_points(poly["points"]) for poly in polys])
    if points.min() >= 0 and (points <= (width, height)).all():
        return polys
    return clip_polys(polys, width, height)
