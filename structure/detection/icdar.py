"""The ICDAR 2015 protocol, which matches the regions that a model found with the labelled ones.

As in that protocol, a labelled region is called a truth, and a region that was found is a detection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import shapely

MAX_BRUTE_FORCE_PAIRS = 400  # Up to this many pairs in an image, comparing all is faster than an R-tree.


@dataclass(frozen=True)
class Matching:
    """The result of matching one image's detections with its ground-truth regions (truths).

    Args:
        matched: The index of the truth and the index of the detection, for each pair that matches.
        missed: The indices of the truths that have no match, and are neither ignored nor invalid.
        false: The indices of the false positives: valid detections that have no match, and do not lie in an
            ignored truth.
        invalid: The number of truths and detections that cross themselves or have no area.
    """

    matched: list[tuple[int, int]]
    missed: list[int]
    false: list[int]
    invalid: int


class PolygonArray:
    """The polygons of many images in one array, with their areas and bounding boxes.

    shapely's overhead per call outweighs its cost per polygon, so all images are handled at once. `spans` has
    the slice of the arrays that belongs to each image.
    """

    def __init__(self, outlines_by_image: Sequence[Sequence[Any]]) -> None:
        self.polygons = to_shapely(list(chain.from_iterable(outlines_by_image)))
        self.is_valid = shapely.is_geometry(self.polygons)
        self.areas = shapely.area(self.polygons)
        self.boxes = shapely.bounds(self.polygons)
        starts = np.cumsum([0, *map(len, outlines_by_image)]).tolist()
        self.spans = list(map(slice, starts, starts[1:]))


def match(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> Matching:
    """Match one image's detected polygons with its ground-truth polygons, by the ICDAR 2015 protocol.

    `ignored` has a flag for each of `truths`, which is true if it is left out of the score.
    """
    return match_all([truths], [ignored], [detections])[0]


def match_all(truths: Sequence[Any], ignored: Sequence[Any], detections: Sequence[Any]) -> list[Matching]:
    """Match detected polygons with ground-truth polygons by the ICDAR 2015 protocol, for many images.

    Each argument, and the result, has an item for each image. `ignored` flags the truths that are left out of
    the score. A truth and a detection match if their IoU is above 0.5, and neither is already matched. A
    detection with more than half of its area inside one ignored truth is not scored. Nor is an invalid
    polygon, whose overlap is undefined.
    """
    labels, regions = PolygonArray(truths), PolygonArray(detections)
    is_ignored = np.concatenate([np.asarray(flags, dtype=bool) for flags in ignored])

    # These arrays have an item for each pair of a label and a region that lie near each other.
    pair_labels, pair_regions = near_pairs(labels, regions)
    overlaps = shapely.area(
        shapely.intersection(labels.polygons[pair_labels], regions.polygons[pair_regions])
    )
    region_areas = regions.areas[pair_regions]
    unions = labels.areas[pair_labels] + region_areas - overlaps

    is_counted = regions.is_valid.copy()
    is_counted[pair_regions[is_ignored[pair_labels] & (overlaps > region_areas / 2)]] = False
    may_match = ~is_ignored[pair_labels] & is_counted[pair_regions] & (overlaps > unions / 2)

    is_missed = (labels.is_valid & ~is_ignored).tolist()
    is_false = is_counted.tolist()
    region_of_label = {}
    pairs = zip(pair_labels[may_match].tolist(), pair_regions[may_match].tolist(), strict=True)
    for label, region in sorted(pairs):
        if is_missed[label] and is_false[region]:
            is_missed[label] = is_false[region] = False
            region_of_label[label] = region

    is_invalid_label = (~labels.is_valid & ~is_ignored).tolist()
    is_invalid_region = (~regions.is_valid).tolist()
    return [
        Matching(
            matched=[
                (label - label_span.start, region_of_label[label] - region_span.start)
                for label in range(label_span.start, label_span.stop)
                if label in region_of_label
            ],
            missed=[index for index, flag in enumerate(is_missed[label_span]) if flag],
            false=[index for index, flag in enumerate(is_false[region_span]) if flag],
            invalid=sum(is_invalid_label[label_span]) + sum(is_invalid_region[region_span]),
        )
        for label_span, region_span in zip(labels.spans, regions.spans, strict=True)
    ]


def near_pairs(labels: PolygonArray, regions: PolygonArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of a label and a detected region that may overlap enough, as two index arrays.

    This cheap filter spares most of the exact intersections. A pair is kept if both are in the same image,
    and the overlap of their bounding boxes exceeds a quarter of the region's area. In any other pair, the
    region can neither match the label nor lie mostly inside it.
    """
    pairs = []
    for label_span, region_span in zip(labels.spans, regions.spans, strict=True):
        label_count = label_span.stop - label_span.start
        region_count = region_span.stop - region_span.start
        if label_count * region_count <= MAX_BRUTE_FORCE_PAIRS:
            image_pairs = np.indices((label_count, region_count)).reshape(2, -1)
        else:
            image_pairs = shapely.STRtree(regions.polygons[region_span]).query(labels.polygons[label_span])
        pairs.append(np.add(image_pairs, [[label_span.start], [region_span.start]]))
    pair_labels, pair_regions = np.hstack(pairs)
    label_boxes, region_boxes = labels.boxes[pair_labels], regions.boxes[pair_regions]
    overlap_starts = np.maximum(label_boxes[:, :2], region_boxes[:, :2])
    overlap_ends = np.minimum(label_boxes[:, 2:], region_boxes[:, 2:])
    is_near = (overlap_ends - overlap_starts).clip(0).prod(1) > regions.areas[pair_regions] / 4
    return pair_labels[is_near], pair_regions[is_near]


def best_overlap(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> float:
    """Return the highest IoU between an image's detections and its labels that are not ignored, or 0."""
    labels = to_shapely(truths)[~np.asarray(ignored, dtype=bool)]
    regions = to_shapely(detections)
    pair_labels, pair_regions = shapely.STRtree(regions).query(labels)
    overlaps = shapely.area(shapely.intersection(labels[pair_labels], regions[pair_regions]))
    unions = shapely.area(labels[pair_labels]) + shapely.area(regions[pair_regions]) - overlaps
    return float(np.max(overlaps / unions, initial=0))


def to_shapely(outlines: Sequence[Any]) -> np.ndarray:
    """Return an array with a shapely polygon for each outline, or None where the outline is not valid."""
    polygons = np.full(len(outlines), None, dtype=object)
    point_counts = np.fromiter(map(len, outlines), int, len(outlines))
    usable_indices = np.flatnonzero(point_counts >= 3)
    if usable_indices.size:
        points = np.concatenate([outlines[index] for index in usable_indices.tolist()], dtype=np.float64)
        ring_of_point = np.arange(len(usable_indices)).repeat(point_counts[usable_indices])
        polygons[usable_indices] = shapely.polygons(shapely.linearrings(points, indices=ring_of_point))
    polygons[~shapely.is_valid(polygons)] = None
    return polygons
