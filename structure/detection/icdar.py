"""The ICDAR 2015 protocol for matching detections with truths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely


@dataclass(frozen=True)
class Matching:
    """What became of one image's regions, as indices into its truths and detections."""

    matched: list[tuple[int, int]]  # truth, detection
    missed: list[int]
    false: list[int]
    invalid: int  # truths and detections that cross themselves or have no area


def match(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> Matching:
    """Pair truths and detections, in order, where their IoU is above 0.5.

    A detection with more than half its area in one ignored truth is set aside. So is an invalid polygon,
    which has no defined overlap.
    """
    truth_shapes, found_shapes = as_shapes(truths), as_shapes(detections)
    valid_truth, valid_found = shapely.is_geometry(truth_shapes), shapely.is_geometry(found_shapes)
    skip = np.asarray(ignored, dtype=bool)

    truth, found = shapely.STRtree(found_shapes).query(truth_shapes)  # the pairs whose boxes overlap
    shared = shapely.area(shapely.intersection(truth_shapes[truth], found_shapes[found]))
    truth_area, found_area = shapely.area(truth_shapes[truth]), shapely.area(found_shapes[found])

    counted = valid_found.copy()
    counted[found[skip[truth] & (shared > found_area / 2)]] = False
    close = ~skip[truth] & counted[found] & (shared > (truth_area + found_area - shared) / 2)

    missed, false = valid_truth & ~skip, counted
    matched = []
    for one, other in sorted(zip(truth[close].tolist(), found[close].tolist(), strict=True)):
        if missed[one] and false[other]:
            missed[one] = false[other] = False
            matched.append((one, other))
    invalid = int((~valid_truth & ~skip).sum() + (~valid_found).sum())
    return Matching(matched, np.flatnonzero(missed).tolist(), np.flatnonzero(false).tolist(), invalid)


def best_overlap(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> float:
    """The highest IoU of any detection with a truth that counts."""
    cared_for, found = as_shapes(truths)[~np.asarray(ignored, dtype=bool)], as_shapes(detections)
    truth, other = shapely.STRtree(found).query(cared_for)
    shared = shapely.area(shapely.intersection(cared_for[truth], found[other]))
    return float(
        np.max(shared / (shapely.area(cared_for[truth]) + shapely.area(found[other]) - shared), initial=0)
    )


def as_shapes(polygons: Sequence[Any]) -> np.ndarray:
    """Shapely polygons, with None for the invalid."""
    shapes = np.full(len(polygons), None, dtype=object)
    for index, points in enumerate(polygons):
        if len(points) >= 3:
            shapes[index] = shapely.polygons(np.asarray(points, dtype=np.float64))
    shapes[~shapely.is_valid(shapes)] = None
    return shapes
