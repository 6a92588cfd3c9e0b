"""The ICDAR 2015 protocol for matching detections with truths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import shapely

FEW_PAIRS = 400  # up to so many in an image, comparing all boxes is quicker than a tree of them


@dataclass(frozen=True)
class Matching:
    """What became of one image's regions, as indices into its truths and detections."""

    matched: list[tuple[int, int]]  # truth, detection
    missed: list[int]
    false: list[int]
    invalid: int  # truths and detections that cross themselves or have no area


class Shapes:
    """The polygons of many images in one array, since shapely's cost is mostly for each call."""

    def __init__(self, images: Sequence[Sequence[Any]]) -> None:
        self.shapes = as_shapes(list(chain.from_iterable(images)))
        self.valid = shapely.is_geometry(self.shapes)
        self.areas, self.boxes = shapely.area(self.shapes), shapely.bounds(self.shapes)
        starts = np.cumsum([0, *map(len, images)]).tolist()
        self.spans = list(map(slice, starts, starts[1:]))


def match(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> Matching:
    return match_all([truths], [ignored], [detections])[0]


def match_all(truths: Sequence[Any], ignored: Sequence[Any], detections: Sequence[Any]) -> list[Matching]:
    """In each image, pair truths and detections, in order, where their IoU is above 0.5.

    A detection with more than half its area in one ignored truth is set aside. So is an invalid polygon,
    which has no defined overlap.
    """
    labels, regions = Shapes(truths), Shapes(detections)
    skip = np.concatenate([np.asarray(flags, dtype=bool) for flags in ignored])
    truth, found = near_pairs(labels, regions)
    shared = shapely.area(shapely.intersection(labels.shapes[truth], regions.shapes[found]))
    truth_area, found_area = labels.areas[truth], regions.areas[found]

    counted = regions.valid.copy()
    counted[found[skip[truth] & (shared > found_area / 2)]] = False
    close = ~skip[truth] & counted[found] & (shared > (truth_area + found_area - shared) / 2)

    missed, false = (labels.valid & ~skip).tolist(), counted.tolist()
    partners = {}
    for one, other in sorted(zip(truth[close].tolist(), found[close].tolist(), strict=True)):
        if missed[one] and false[other]:
            missed[one] = false[other] = False
            partners[one] = other
    bad_truths, bad_regions = (~labels.valid & ~skip).tolist(), (~regions.valid).tolist()
    return [
        Matching(
            [
                (one - own.start, partners[one] - theirs.start)
                for one in range(own.start, own.stop)
                if one in partners
            ],
            [index for index, flag in enumerate(missed[own]) if flag],
            [index for index, flag in enumerate(false[theirs]) if flag],
            sum(bad_truths[own]) + sum(bad_regions[theirs]),
        )
        for own, theirs in zip(labels.spans, regions.spans, strict=True)
    ]


def near_pairs(labels: Shapes, regions: Shapes) -> tuple[np.ndarray, np.ndarray]:
    """The truths and detections of one image whose boxes share at least a quarter of the detection's area.

    No other pair can match, or hide a detection.
    """
    pairs = []
    for own, theirs in zip(labels.spans, regions.spans, strict=True):
        shape = (own.stop - own.start, theirs.stop - theirs.start)
        if shape[0] * shape[1] <= FEW_PAIRS:
            local = np.indices(shape).reshape(2, -1)
        else:
            local = shapely.STRtree(regions.shapes[theirs]).query(labels.shapes[own])
        pairs.append(np.add(local, [[own.start], [theirs.start]]))
    truth, found = np.hstack(pairs)
    one, other = labels.boxes[truth], regions.boxes[found]
    sides = (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0)
    near = sides.prod(1) > regions.areas[found] / 4
    return truth[near], found[near]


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
    sizes = np.fromiter(map(len, polygons), int, len(polygons))
    if (whole := np.flatnonzero(sizes >= 3)).size:
        points = np.concatenate([polygons[index] for index in whole.tolist()], dtype=np.float64)
        owners = np.arange(len(whole)).repeat(sizes[whole])
        shapes[whole] = shapely.polygons(shapely.linearrings(points, indices=owners))
    shapes[~shapely.is_valid(shapes)] = None
    return shapes
