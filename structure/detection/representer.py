"""Turning a detector's probability map into regions with scores."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from pathlib import PurePath
from typing import Any, Self

import cv2
import numpy as np
from pydantic import PositiveFloat, PositiveInt

from concern.config.bounds import Fraction, ShrinkRatio
from concern.errors import InputError
from concern.imaging.geometry import area, clockwise, offset, perimeter, shrink_distance
from structure.detection.reading_order import reading_order

log = logging.getLogger("labrig")

Maps = Any  # This is a tensor, or an array from an ONNX file, which runs without torch.
ImageRegions = tuple[list[np.ndarray], list[float]]  # These are the regions of one image, and their scores.
BatchRegions = tuple[list[list[np.ndarray]], list[list[float]]]  # These are the same for each of many images.

# A kernel is a patch of text pixels in the map. The model is trained to mark each region shrunk to such a
# patch, so a kernel is grown to give the region. These are the minimum thicknesses of a kernel and of a
# region, in pixels.
MIN_KERNEL_THICKNESS = 3
MIN_REGION_THICKNESS = 5
MAX_WEAK_CANDIDATES = 1000  # Regions under `box_thresh` fill an image's candidates up to this number.


class Detections(tuple[list[list[np.ndarray]], list[list[float]]]):
    """The pair `(regions per image, scores per image)`, which also keeps the regions that scored too low.

    Args:
        pair: The regions and the scores.
        candidates: The same pair with the regions under `box_thresh` too; by default `pair` itself.
        box_thresh: The minimum score of a region in `pair`, if that is known.
    """

    candidates: BatchRegions
    box_thresh: float | None

    def __new__(
        cls, pair: BatchRegions, candidates: BatchRegions | None = None, box_thresh: float | None = None
    ) -> Self:
        detections = super().__new__(cls, pair)
        detections.candidates = candidates or (detections[0], detections[1])
        detections.box_thresh = box_thresh
        return detections


def result_rows(regions: list[np.ndarray], scores: list[float]) -> str:
    """Return an image's regions as text in the ICDAR competition's format: `x,y,x,y,…,score` on each row."""
    rows = []
    for region, score in zip(regions, scores, strict=True):
        coordinates = ",".join(map(str, region.ravel().tolist()))
        rows.append(f"{coordinates},{score:.4f}\n")
    return "".join(rows)


def crop_padding(batch: dict[str, Any], maps: Maps) -> list[np.ndarray]:
    """Return each image's map as a (channels, height, width) array, cropped to its size before padding.

    `batch["unpadded"]` has those sizes. The key is absent if the batch needed no padding.
    """
    arrays = maps if isinstance(maps, np.ndarray) else maps.detach().float().cpu().numpy()
    sizes = batch.get("unpadded") or [arrays.shape[-2:]] * len(arrays)
    return [array[:, :height, :width] for array, (height, width) in zip(arrays, sizes, strict=True)]


@dataclass
class SegDetectorRepresenter:
    """Turn probability maps into `(regions per image, scores per image)`, in each image's own coordinates.

    Each patch of text pixels is traced, and then grown to make up for the shrinking of the training targets.

    Args:
        thresh: The probability above which a pixel is text.
        box_thresh: The minimum mean probability of a region.
        max_candidates: The maximum number of regions in an image; the best-scoring are kept. By default
            every region that reaches `box_thresh` is kept.
        polygon: Return outlines instead of rotated rectangles.
        grow_ratio: Without `shrink_ratio`, a region grows by this × area / perimeter; by default 1.5, or 2
            for polygons.
        dest: Which of a model's maps to read, if it returns several.
        shrink_ratio: An alternative to `grow_ratio`: undo the shrinking of MakeSegDetectionData at this
            ratio. By default it is the ratio in the training data's processes, except in a file of DB's.
    """

    thresh: Fraction = 0.3
    box_thresh: Fraction = 0.6
    max_candidates: PositiveInt | None = None
    polygon: bool = False
    grow_ratio: PositiveFloat | None = None
    dest: str = "binary"
    shrink_ratio: ShrinkRatio | None = None

    labrig_task = "detection"
    alternatives = ("grow_ratio", "shrink_ratio")
    undoes = ("MakeSegDetectionData", "shrink_ratio")

    def __post_init__(self) -> None:
        """Raise InputError if both ways of growing a shrunk text region to its full size are set."""
        if self.grow_ratio and self.shrink_ratio:
            raise InputError("give either `grow_ratio` or `shrink_ratio`")

    @property
    def growth_factor(self) -> float:
        """`grow_ratio`, or else its default for polygons or for rectangles."""
        return self.grow_ratio or (2.0 if self.polygon else 1.5)

    def chosen_maps(self, pred: Maps | dict[str, Maps]) -> Maps:
        """Return `pred[self.dest]`. A prediction that is not a dict counts as the map `binary`."""
        maps = pred if isinstance(pred, dict) else {"binary": pred}
        if self.dest not in maps:
            raise InputError(f"`dest`: in evaluation the model gives only {', '.join(maps)}, not {self.dest}")
        return maps[self.dest]

    def represent(self, batch: dict[str, Any], pred: Maps | dict[str, Maps]) -> Detections:
        """Return the regions of each image that score at least `box_thresh`, and their scores."""
        maps_and_shapes = zip(crop_padding(batch, self.chosen_maps(pred)), batch["shape"], strict=True)
        results = [self.find(image_map[0], *map(int, shape)) for image_map, shape in maps_and_shapes]
        regions = [image_regions for image_regions, _ in results]
        scores = [image_scores for _, image_scores in results]
        is_kept = [[score >= self.box_thresh for score in image_scores] for image_scores in scores]
        kept_pair = (keep_flagged(regions, is_kept), keep_flagged(scores, is_kept))
        return Detections(kept_pair, candidates=(regions, scores), box_thresh=self.box_thresh)

    def records(self, batch: dict[str, Any], output: Detections) -> Iterator[dict[str, Any]]:
        """Yield what `labrig predict --data` writes for each image: its `regions`, in reading order."""
        for regions, scores in zip(*output, strict=True):
            order = reading_order(regions)
            yield {"regions": [{"points": regions[index], "score": scores[index]} for index in order]}

    def result_files(self, batch: dict[str, Any], output: Detections) -> Iterator[tuple[str, str]]:
        """Yield the name and the text of each image's result file, in the ICDAR competition's format."""
        for filename, regions, scores in zip(batch["filename"], *output, strict=True):
            yield f"res_{PurePath(filename).stem}.txt", result_rows(regions, scores)

    def find(self, probability: np.ndarray, height: int, width: int) -> ImageRegions:
        """Return the regions in one probability map and their scores, including those under `box_thresh`.

        The regions are in the coordinates of an image of this `height` and `width`. If there are more than
        `max_candidates` regions, only the best-scoring are returned.
        """
        contours, _ = cv2.findContours(self.text_mask(probability), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        # The outline of a hole winds the other way, so its signed area is positive.
        contours = [contour for contour in contours if cv2.contourArea(contour, oriented=True) <= 0]
        trace = self.trace_polygons if self.polygon else self.trace_boxes
        regions, scores = trace(contours, probability)
        # Regions under `box_thresh` are usually dropped later, so only losing better ones is worth a warning.
        count = sum(score >= self.box_thresh for score in scores)
        limit = self.max_candidates or max(count, MAX_WEAK_CANDIDATES)
        if count > limit:
            log.warning(f"kept the best {limit} of {count} regions; raise `max_candidates`")
        if len(scores) > limit:
            best_indices = sorted(range(len(scores)), key=lambda index: -scores[index])[:limit]
            regions = [regions[index] for index in best_indices]
            scores = [scores[index] for index in best_indices]
        if not scores:
            return [], []
        scale = (width / probability.shape[1], height / probability.shape[0])
        points = (np.concatenate(regions) * scale).round().clip(0, (width, height)).astype(np.int32)
        ends = list(accumulate(map(len, regions)))
        return [points[start:end] for start, end in pairwise([0, *ends])], scores

    def text_mask(self, probability: np.ndarray) -> np.ndarray:
        """Return an 8-bit mask of the pixels whose probability of being text is above `thresh`."""
        return (probability > self.thresh).view(np.uint8)

    def margin(self, shrunk_area: float, shrunk_perimeter: float) -> float:
        """Return how many pixels a predicted text region must grow on each side to reach its full size.

        DBNet marks each region shrunk in its probability map. With `shrink_ratio`, the result undoes the
        shrinking of the training targets. Otherwise it is the DBNet paper's `grow_ratio` × area / perimeter,
        which at a given `grow_ratio` is exact for only one aspect ratio.
        """
        if self.shrink_ratio:
            return shrink_distance(shrunk_area, shrunk_perimeter, self.shrink_ratio)
        return self.growth_factor * shrunk_area / shrunk_perimeter

    def trace_boxes(self, contours: Sequence[np.ndarray], probability: np.ndarray) -> ImageRegions:
        """Return a grown, rotated rectangle for each contour that is not too thin, and the score of each.

        A contour outlines a kernel, the shrunk text region that the model predicts, so its rectangle is grown
        to the region's full size. A score is the mean probability inside the rectangle before it is grown.
        """
        shrunk_boxes, grown_boxes = [], []
        for contour in contours:
            centre, (width, height), angle = cv2.minAreaRect(contour)
            if self.shrink_ratio:
                # Undoing the shrinking magnifies any error in a kernel's thickness, and the contour's area
                # measures that thickness better than the rectangle's area does. A long line's kernel may be
                # very thin, so no kernel is dropped here.
                shrunk_area = cv2.contourArea(contour)
            elif min(width, height) >= MIN_KERNEL_THICKNESS:
                shrunk_area = width * height
            else:
                continue
            growth = 2 * self.margin(shrunk_area, 2 * (width + height))
            if min(width, height) + growth >= MIN_REGION_THICKNESS:
                shrunk_boxes.append(cv2.boxPoints((centre, (width, height), angle)))
                grown_boxes.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)))
        if not grown_boxes:
            return [], []
        regions = list(clockwise(np.array(grown_boxes, dtype=np.float64)))
        return regions, means_inside(np.array(shrunk_boxes), probability)

    def trace_polygons(self, contours: Sequence[np.ndarray], probability: np.ndarray) -> ImageRegions:
        """Return a grown outline for each contour that is not too small, and the score of each."""
        results = [result for contour in contours if (result := self.trace_polygon(contour, probability))]
        return [points for points, _ in results], [score for _, score in results]

    def trace_polygon(self, contour: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, float] | None:
        """Return a contour's outline, simplified and grown, and the mean probability inside before growing.

        The outline is grown because the model predicts shrunk regions. Return None if the simplified outline
        has fewer than four points, or the grown one is too thin.
        """
        length = cv2.arcLength(contour, True)
        tolerance = 0.002 * length
        if self.shrink_ratio and length:
            # Without this limit, a long and thin outline would be simplified to a line.
            tolerance = min(tolerance, cv2.contourArea(contour) / length / 2)
        points = cv2.approxPolyDP(contour, tolerance, True).reshape(-1, 2)
        if len(points) < 4:
            return None
        rings = offset(points, self.margin(area(points), perimeter(points)))
        outline = max(rings, key=area, default=None)  # Any smaller rings are holes.
        if outline is None or min(cv2.minAreaRect(outline)[1]) < MIN_REGION_THICKNESS:
            return None
        return outline, means_inside(points[None], probability)[0]


def keep_flagged(items_by_image: list[list[Any]], flags_by_image: list[list[bool]]) -> list[list[Any]]:
    """Return each image's list with only the items whose flag is true."""
    return [list(compress(items, flags)) for items, flags in zip(items_by_image, flags_by_image, strict=True)]


def means_inside(polygons: np.ndarray, probability: np.ndarray) -> list[float]:
    """Return the mean of a probability map inside each polygon of an array of shape (polygons, points, 2).

    NumPy's overhead per call dominates, so the bounds of all polygons are computed at once.
    """
    last_pixel = (probability.shape[1] - 1, probability.shape[0] - 1)
    starts = np.floor(polygons.min(axis=1)).clip(0, last_pixel).astype(int)
    ends = np.ceil(polygons.max(axis=1)).clip(0, last_pixel).astype(int) + 1
    outlines = (polygons - starts[:, None]).astype(np.int32)
    means = []
    for outline, (left, top), (right, bottom) in zip(outlines, starts.tolist(), ends.tolist(), strict=True):
        mask = np.zeros((bottom - top, right - left), dtype=np.uint8)
        cv2.fillPoly(mask, [outline], (1,))
        means.append(cv2.mean(probability[top:bottom, left:right], mask)[0])
    return means
