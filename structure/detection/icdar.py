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
        false_positives: The indices of the valid detections that have no match, and do not lie in an ignored
            truth.
        invalid: The number of truths and detections that cross themselves or have no area.
    """

    matched: list[tuple[int, int]]
    missed: list[int]
    false_positives: list[int]
    invalid: int


class PolygonArray:
    """The polygons of many images in one array, with their areas and bounding boxes.

    shapely's overhead per call outweighs its cost per polygon, so all images are handled at once. `spans` has
    the slice of the arrays that belongs to each image.
    """

    def __init__(self, outlines_by_image: Sequence[Sequence[Any]]) -> None:
        """Convert the outlines of all images to one flat array of shapely polygons, and measure them."""
        self.polygons = to_shapely(list(chain.from_iterable(outlines_by_image)))
        self.is_valid = shapely.is_geometry(self.polygons)
        self.areas = shapely.area(self.polygons)
        self.boxes = shapely.bounds(self.polygons)
        starts = np.cumsum([0, *map(len, outlines_by_image)]).tolist()
        self.spans = list(map(slice, starts, starts[1:]))


class Overlaps:
    """The truths and detections of many images that may match, which is the costly part of a matching.

    The arguments are those of `match_all`. An index counts the truths, or the detections, of all the images.

    Attributes:
        is_counted_truth: Whether each truth is valid and not ignored.
        is_counted_detection: Whether each detection is valid, and does not lie mostly in an ignored truth.
        pairs: The sorted indices of each counted truth and counted detection whose IoU is above 0.5.
    """

    def __init__(
        self,
        truths_by_image: Sequence[Any],
        ignored_by_image: Sequence[Any],
        detections_by_image: Sequence[Any],
    ) -> None:
        """Intersect each image's true polygons with the detected polygons that lie near them."""
        self.truths = truths = PolygonArray(truths_by_image)
        self.detections = detections = PolygonArray(detections_by_image)
        self.is_ignored = np.concatenate([np.asarray(flags, dtype=bool) for flags in ignored_by_image])

        # These arrays have an item for each pair of a truth and a detection that lie near each other.
        pair_truths, pair_detections = near_pairs(truths, detections)
        areas = shapely.area(
            shapely.intersection(truths.polygons[pair_truths], detections.polygons[pair_detections])
        )
        detection_areas = detections.areas[pair_detections]
        unions = truths.areas[pair_truths] + detection_areas - areas
        has_ignored_truth = self.is_ignored[pair_truths]

        self.is_counted_truth = truths.is_valid & ~self.is_ignored
        self.is_counted_detection = detections.is_valid.copy()
        self.is_counted_detection[pair_detections[has_ignored_truth & (areas > detection_areas / 2)]] = False
        may_match = ~has_ignored_truth & self.is_counted_detection[pair_detections] & (areas > unions / 2)
        self.pairs = sorted(
            zip(pair_truths[may_match].tolist(), pair_detections[may_match].tolist(), strict=True)
        )

    def counts(self, is_kept: np.ndarray) -> dict[str, int]:
        """Return the numbers of `matched` pairs, `detections` and `truths`, for the flagged detections."""
        flags = is_kept.tolist()
        return {
            "matched": len(match_in_turn([pair for pair in self.pairs if flags[pair[1]]])),
            "detections": int(np.count_nonzero(self.is_counted_detection & is_kept)),
            "truths": int(np.count_nonzero(self.is_counted_truth)),
        }


def match_in_turn(pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Return the detection of each truth that gets one, if each takes the first that is still unmatched.

    `pairs` has the sorted indices of each truth and detection that overlap enough.
    """
    detection_of_truth: dict[int, int] = {}
    matched_detections = set()
    for truth, detection in pairs:
        if truth not in detection_of_truth and detection not in matched_detections:
            detection_of_truth[truth] = detection
            matched_detections.add(detection)
    return detection_of_truth


def match(truths: Sequence[Any], ignored: Any, detections: Sequence[Any]) -> Matching:
    """Match one image's detected polygons with its ground-truth polygons, by the ICDAR 2015 protocol.

    `ignored` has a flag for each of `truths`, which is true if it is left out of the score.
    """
    return match_all([truths], [ignored], [detections])[0]


def match_all(
    truths_by_image: Sequence[Any], ignored_by_image: Sequence[Any], detections_by_image: Sequence[Any]
) -> list[Matching]:
    """Match detected polygons with ground-truth polygons by the ICDAR 2015 protocol, for many images.

    Each argument, and the result, has an item for each image. `ignored_by_image` flags the truths that are
    left out of the score. A truth and a detection match if their IoU is above 0.5, and neither is already
    matched. A detection with more than half of its area inside one ignored truth is not scored. Nor is an
    invalid polygon, whose overlap is undefined.
    """
    overlaps = Overlaps(truths_by_image, ignored_by_image, detections_by_image)
    truths, detections, is_ignored = overlaps.truths, overlaps.detections, overlaps.is_ignored
    detection_of_truth = match_in_turn(overlaps.pairs)
    is_missed = overlaps.is_counted_truth.tolist()
    is_false_positive = overlaps.is_counted_detection.tolist()
    for truth, detection in detection_of_truth.items():
        is_missed[truth] = is_false_positive[detection] = False

    is_invalid_truth = (~truths.is_valid & ~is_ignored).tolist()
    is_invalid_detection = (~detections.is_valid).tolist()
    return [
        Matching(
            matched=[
                (truth - truth_span.start, detection_of_truth[truth] - detection_span.start)
                for truth in range(truth_span.start, truth_span.stop)
                if truth in detection_of_truth
            ],
            missed=[index for index, flag in enumerate(is_missed[truth_span]) if flag],
            false_positives=[index for index, flag in enumerate(is_false_positive[detection_span]) if flag],
            invalid=sum(is_invalid_truth[truth_span]) + sum(is_invalid_detection[detection_span]),
        )
        for truth_span, detection_span in zip(truths.spans, detections.spans, strict=True)
    ]


def near_pairs(truths: PolygonArray, detections: PolygonArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of a true and a detected polygon that may overlap enough, as two index arrays.

    This cheap filter spares most of the exact intersections. A pair is kept if both are in the same image,
    and the overlap of their bounding boxes exceeds a quarter of the detection's area. In any other pair, the
    detection can neither match the truth nor lie mostly inside it.
    """
    pairs = []
    for truth_span, detection_span in zip(truths.spans, detections.spans, strict=True):
        truth_count = truth_span.stop - truth_span.start
        detection_count = detection_span.stop - detection_span.start
        if truth_count * detection_count <= MAX_BRUTE_FORCE_PAIRS:
            image_pairs = np.indices((truth_count, detection_count)).reshape(2, -1)
        else:
            image_pairs = shapely.STRtree(detections.polygons[detection_span]).query(
                truths.polygons[truth_span]
            )
        pairs.append(np.add(image_pairs, [[truth_span.start], [detection_span.start]]))
    pair_truths, pair_detections = np.hstack(pairs)
    truth_boxes, detection_boxes = truths.boxes[pair_truths], detections.boxes[pair_detections]
    overlap_starts = np.maximum(truth_boxes[:, :2], detection_boxes[:, :2])
    overlap_ends = np.minimum(truth_boxes[:, 2:], detection_boxes[:, 2:])
    is_near = (overlap_ends - overlap_starts).clip(0).prod(1) > detections.areas[pair_detections] / 4
    return pair_truths[is_near], pair_detections[is_near]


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
