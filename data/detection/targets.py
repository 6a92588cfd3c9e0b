"""The maps that DBNet learns to draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely
from pydantic import NonNegativeFloat

from concern.config.bounds import Fraction, ShrinkRatio
from concern.config.slots import Objection
from concern.imaging.geometry import area, distance_to_outline, offset, perimeter
from concern.imaging.uint8_array import Uint8Array
from concern.roles import Sample
from data.detection.clipping import pieces_inside
from data.processes.uint8 import Uint8Process


def margin(polygon: np.ndarray, shrink_ratio: float) -> float:
    """The paper's D: how far an outline moves in for the text kernel, and out for the border."""
    return area(polygon) * (1 - shrink_ratio**2) / max(perimeter(polygon), 1e-9)


def size_of(sample: Sample) -> tuple[int, int]:
    image = sample["image"].values if isinstance(sample["image"], Uint8Array) else sample["image"]
    return image.shape[:2] if isinstance(image, np.ndarray) else tuple(image.shape[-2:])


def on_canvas(
    polygons: list[np.ndarray], ignored: np.ndarray, width: int, height: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Cut at the edges. A polygon that cannot be cut, or has no part inside, stays as an ignored one."""
    kept, flags = [], []
    last_pixel = np.array([width - 1, height - 1], dtype=np.float64)
    for polygon, flag in zip(polygons, ignored, strict=True):
        pieces = pieces_inside(polygon, width, height)
        for piece in pieces or [polygon]:
            kept.append(np.minimum(np.maximum(piece, 0), last_pixel))
            flags.append(flag or not pieces)
    return kept, np.array(flags, dtype=bool)


@dataclass
class MakeSegDetectionData(Uint8Process):
    """Add `gt`, the shrunk polygons, and `mask`, which is 0 where the loss must not look.

    Args:
        min_text_size: A polygon with a bounding side under this many pixels is ignored.
        shrink_ratio: Nearer 1, polygons shrink less.
    """

    min_text_size: NonNegativeFloat = 8
    shrink_ratio: ShrinkRatio = 0.4

    needs = ("polygons", "ignore_tags")

    def apply_uint8(self, sample: Sample) -> Sample:
        height, width = size_of(sample)
        polygons = [np.asarray(polygon, dtype=np.float64) for polygon in sample["polygons"]]
        ignored = np.array(sample["ignore_tags"], dtype=bool)
        if sample.get("is_training", True):
            polygons, ignored = on_canvas(polygons, ignored, width, height)
        gt = np.zeros((height, width), dtype=np.uint8)
        mask = np.ones((height, width), dtype=np.uint8)
        for index, polygon in enumerate(polygons):
            kernels = [] if ignored[index] else self.shrink(polygon)
            if kernels:
                cv2.fillPoly(gt, kernels, (1,))
            else:
                cv2.fillPoly(mask, [polygon.astype(np.int32)], (0,))
                ignored[index] = True
        # Ignoring tiny text in validation changes scores. DB's published ones rely on it, so just count it.
        if not sample.get("is_training", True):
            sample["newly_ignored"] = int(ignored.sum() - np.sum(sample["ignore_tags"]))
        sample.update(polygons=polygons, ignore_tags=ignored, gt=Uint8Array(gt[None]), mask=Uint8Array(mask))
        return sample

    def shrink(self, polygon: np.ndarray) -> list[np.ndarray]:
        xs, ys = polygon.T.tolist()
        if min(max(xs) - min(xs), max(ys) - min(ys)) < self.min_text_size or area(polygon) < 1:
            return []
        if len(polygon) > 3 and not shapely.is_valid(shapely.polygons(polygon)):
            return []
        return offset(polygon, -margin(polygon, self.shrink_ratio))


@dataclass
class MakeBorderMap(Uint8Process):
    """Add `thresh_map`, which peaks on each outline, and `thresh_mask`, the grown polygons.

    Args:
        shrink_ratio: Nearer 1, the border is narrower.
        thresh_min: The map's value away from outlines.
        thresh_max: The map's value on an outline.
    """

    shrink_ratio: ShrinkRatio = 0.4
    thresh_min: Fraction = 0.3
    thresh_max: Fraction = 0.7

    needs = ("polygons", "ignore_tags")

    @classmethod
    def objections(cls, arguments: dict[str, Any]) -> Iterator[Objection]:
        if arguments.get("thresh_min", cls.thresh_min) >= arguments.get("thresh_max", cls.thresh_max):
            yield Objection("thresh_min", "`thresh_min` is not below `thresh_max`", "try 0.3 and 0.7")

    def apply_uint8(self, sample: Sample) -> Sample:
        border = np.full(size_of(sample), self.thresh_min, dtype=np.float32)
        mask = np.zeros(border.shape, dtype=np.uint8)
        for polygon, ignored in zip(sample["polygons"], sample["ignore_tags"], strict=True):
            if not ignored:
                self.draw_border(np.asarray(polygon, dtype=np.float64), border, mask)
        sample.update(thresh_map=border, thresh_mask=Uint8Array(mask))
        return sample

    def draw_border(self, polygon: np.ndarray, border: np.ndarray, mask: np.ndarray) -> None:
        distance = margin(polygon, self.shrink_ratio)
        if not distance or not (rings := offset(polygon, distance)):
            return
        grown = max(rings, key=area) if len(rings) > 1 else rings[0]  # any others are holes
        cv2.fillPoly(mask, [grown], (1,))
        x, y, width, height = cv2.boundingRect(grown)
        left, right = (min(max(one, 0), mask.shape[1]) for one in (x, x + width))
        top, bottom = (min(max(one, 0), mask.shape[0]) for one in (y, y + height))
        box = border[top:bottom, left:right]
        nearness = distance_to_outline(polygon, range(left, right), range(top, bottom), reach=distance)
        np.subtract(1, np.divide(nearness, distance, out=nearness), out=nearness)
        nearness *= self.thresh_max - self.thresh_min
        nearness += self.thresh_min
        np.maximum(box, nearness, out=box)
