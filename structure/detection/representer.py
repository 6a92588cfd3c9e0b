"""From a probability map to scored regions."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from pathlib import PurePath
from typing import Any

import cv2
import numpy as np
from pydantic import PositiveFloat, PositiveInt

from concern.config.bounds import Fraction, ShrinkRatio
from concern.errors import InputError
from concern.imaging.geometry import area, clockwise, offset, perimeter, shrink_distance
from structure.detection.reading_order import reading_order

log = logging.getLogger("labrig")

Maps = Any  # a tensor, or an array from an ONNX file, which runs without torch
Found = tuple[list[list[np.ndarray]], list[list[float]]]
Traced = tuple[list[np.ndarray], list[float]]

SMALLEST_KERNEL = 3
SMALLEST_REGION = 5


class Detections(tuple[list[list[np.ndarray]], list[list[float]]]):
    """`(regions per image, scores per image)`, which also remembers the candidates under `box_thresh`."""

    candidates: Found
    box_thresh: float


def result_rows(regions: list[np.ndarray], scores: list[float]) -> str:
    """An image's results in the ICDAR competition's format."""
    pairs = zip(regions, scores, strict=True)
    return "".join(",".join(map(str, one.ravel().tolist())) + f",{score:.4f}\n" for one, score in pairs)


def unpadded(batch: dict[str, Any], maps: Maps) -> list[np.ndarray]:
    """Each image's (channels, height, width) array, less any padding that batching added."""
    arrays = maps if isinstance(maps, np.ndarray) else maps.detach().float().cpu().numpy()
    sizes = batch.get("unpadded") or [arrays.shape[-2:]] * len(arrays)
    return [array[:, :height, :width] for array, (height, width) in zip(arrays, sizes, strict=True)]


@dataclass
class SegDetectorRepresenter:
    """Return `(regions per image, scores per image)`, in the original image's coordinates.

    Args:
        thresh: The probability above which a pixel is text.
        box_thresh: The least mean probability of a region.
        max_candidates: The most regions in an image; the best-scoring are kept.
        polygon: Return outlines in place of rotated rectangles.
        grow_ratio: A region grows by this × area / perimeter; by default 1.5, or 2 for polygons.
        dest: Which of a model's maps to read, if it returns several.
        shrink_ratio: In place of `grow_ratio`: undo the shrinking of MakeSegDetectionData at this ratio.
    """

    thresh: Fraction = 0.3
    box_thresh: Fraction = 0.6
    max_candidates: PositiveInt = 1000
    polygon: bool = False
    grow_ratio: PositiveFloat | None = None
    dest: str = "binary"
    shrink_ratio: ShrinkRatio | None = None

    labrig_task = "detection"
    alternatives = ("grow_ratio", "shrink_ratio")

    def __post_init__(self) -> None:
        if self.grow_ratio and self.shrink_ratio:
            raise InputError("give either `grow_ratio` or `shrink_ratio`")

    def chosen_maps(self, pred: Maps | dict[str, Maps]) -> Maps:
        maps = pred if isinstance(pred, dict) else {"binary": pred}
        if self.dest not in maps:
            raise InputError(f"`dest`: in evaluation the model gives only {', '.join(maps)}, not {self.dest}")
        return maps[self.dest]

    def represent(self, batch: dict[str, Any], pred: Maps | dict[str, Maps]) -> Detections:
        images = zip(unpadded(batch, self.chosen_maps(pred)), batch["shape"], strict=True)
        found = [self.find(one[0], *map(int, shape)) for one, shape in images]
        regions, scores = [regions for regions, _ in found], [scores for _, scores in found]
        sure = [[score >= self.box_thresh for score in image] for image in scores]
        detections = Detections((chosen(regions, sure), chosen(scores, sure)))
        detections.candidates, detections.box_thresh = (regions, scores), self.box_thresh
        return detections

    def records(self, batch: dict[str, Any], output: Detections) -> Iterator[dict[str, Any]]:
        """For `labrig predict --data`, in reading order."""
        for regions, scores in zip(*output, strict=True):
            yield {
                "regions": [{"points": regions[one], "score": scores[one]} for one in reading_order(regions)]
            }

    def result_files(self, batch: dict[str, Any], output: Detections) -> Iterator[tuple[str, str]]:
        for filename, regions, scores in zip(batch["filename"], *output, strict=True):
            yield f"res_{PurePath(filename).stem}.txt", result_rows(regions, scores)

    def find(self, probability: np.ndarray, height: int, width: int) -> tuple[list[np.ndarray], list[float]]:
        """The candidates in one map, whatever their scores."""
        contours, _ = cv2.findContours(self.kernels(probability), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        contours = [one for one in contours if cv2.contourArea(one, oriented=True) <= 0]  # holes wind back
        trace = self.trace_polygons if self.polygon else self.trace_boxes
        regions, scores = trace(contours, probability)
        if (count := sum(score >= self.box_thresh for score in scores)) > self.max_candidates:
            log.warning(f"kept the best {self.max_candidates} of {count} regions; raise `max_candidates`")
        if len(scores) > self.max_candidates:
            best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.max_candidates]
            regions, scores = [regions[index] for index in best], [scores[index] for index in best]
        if not scores:
            return [], []
        scale = (width / probability.shape[1], height / probability.shape[0])
        points = (np.concatenate(regions) * scale).round().clip(0, (width, height)).astype(np.int32)
        ends = list(accumulate(map(len, regions)))
        return [points[start:end] for start, end in pairwise([0, *ends])], scores

    def kernels(self, probability: np.ndarray) -> np.ndarray:
        """A mask of the pixels that are text."""
        return (probability > self.thresh).view(np.uint8)

    def margin(self, kernel_area: float, kernel_perimeter: float) -> float:
        """How far a kernel's outline moves out. DB's formula is right for only one shape at each ratio."""
        if self.shrink_ratio:
            return shrink_distance(kernel_area, kernel_perimeter, self.shrink_ratio)
        return (self.grow_ratio or (2.0 if self.polygon else 1.5)) * kernel_area / kernel_perimeter

    def trace_boxes(self, contours: Sequence[np.ndarray], probability: np.ndarray) -> Traced:
        kernels, grown = [], []
        for contour in contours:
            centre, (width, height), angle = cv2.minAreaRect(contour)
            if self.shrink_ratio:
                # Undoing the shrinking magnifies a kernel's thickness, which its own area measures better
                # than its rectangle's. A long line's kernel may be very thin, so none is dropped here.
                kernel_area = cv2.contourArea(contour)
            elif min(width, height) >= SMALLEST_KERNEL:
                kernel_area = width * height
            else:
                continue
            growth = 2 * self.margin(kernel_area, 2 * (width + height))
            if min(width, height) + growth >= SMALLEST_REGION:
                kernels.append(cv2.boxPoints((centre, (width, height), angle)))
                grown.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)))
        if not grown:
            return [], []
        return list(clockwise(np.array(grown, dtype=np.float64))), means_inside(
            np.array(kernels), probability
        )

    def trace_polygons(self, contours: Sequence[np.ndarray], probability: np.ndarray) -> Traced:
        found = [region for contour in contours if (region := self.trace_polygon(contour, probability))]
        return [points for points, _ in found], [score for _, score in found]

    def trace_polygon(self, contour: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, float] | None:
        length = cv2.arcLength(contour, True)
        tolerance = 0.002 * length
        if self.shrink_ratio and length:  # or a long, thin kernel would be simplified to a line
            tolerance = min(tolerance, cv2.contourArea(contour) / length / 2)
        points = cv2.approxPolyDP(contour, tolerance, True).reshape(-1, 2)
        if len(points) < 4:
            return None
        rings = offset(points, self.margin(area(points), perimeter(points)))
        grown = max(rings, key=area, default=None)  # any others are holes
        if grown is None or min(cv2.minAreaRect(grown)[1]) < SMALLEST_REGION:
            return None
        return grown, means_inside(points[None], probability)[0]


def chosen(images: list[list[Any]], flags: list[list[bool]]) -> list[list[Any]]:
    return [list(compress(*pair)) for pair in zip(images, flags, strict=True)]


def means_inside(polygons: np.ndarray, probability: np.ndarray) -> list[float]:
    """For polygons of one number of points. NumPy's cost is mostly for each call, so it takes all at once."""
    limit = (probability.shape[1] - 1, probability.shape[0] - 1)
    starts = np.floor(polygons.min(axis=1)).clip(0, limit).astype(int)
    ends = np.ceil(polygons.max(axis=1)).clip(0, limit).astype(int) + 1
    outlines, means = (polygons - starts[:, None]).astype(np.int32), []
    for outline, (left, top), (right, bottom) in zip(outlines, starts.tolist(), ends.tolist(), strict=True):
        mask = np.zeros((bottom - top, right - left), dtype=np.uint8)
        cv2.fillPoly(mask, [outline], (1,))
        means.append(cv2.mean(probability[top:bottom, left:right], mask)[0])
    return means
