"""The data processes that draw the maps which DBNet learns to predict.

A region's kernel is its polygon, shrunk so that neighbouring regions do not touch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely
from pydantic import NonNegativeFloat

from concern.config.bounds import Fraction, ShrinkRatio
from concern.config.markers import Objection
from concern.imaging.geometry import area, distance_to_outline, intersection, offset, perimeter
from concern.imaging.uint8_array import Uint8Array, unwrap
from concern.roles import Sample
from data.detection.clipping import clip_polygon
from data.processes.uint8 import Uint8Process


def margin(polygon: np.ndarray, shrink_ratio: float) -> float:
    """Return the offset in pixels by which a polygon is shrunk or grown for DBNet's targets.

    This is the paper's D = area × (1 − r²) / perimeter, where r is `shrink_ratio`.
    """
    return area(polygon) * (1 - shrink_ratio**2) / max(perimeter(polygon), 1e-9)


def shrink_in_one_piece(polygon: np.ndarray, distance: float) -> list[np.ndarray]:
    """Return the outline of a polygon shrunk by `distance`, in a list that is empty if nothing is left.

    A polygon with narrow places would fall into pieces, and teach a detector to split its text. It is then
    shrunk less, until it holds together, but kept within the convex hull of the pieces, so that it gets
    no wider than they are. Pieces remain only if even the unshrunk polygon cannot join them there.
    """
    pieces = offset(polygon, -distance)
    if len(pieces) > 1:
        hull = cv2.convexHull(np.vstack(pieces))[:, 0]
        for smaller_distance in np.linspace(distance, 0, 11)[1:]:
            joined_pieces = intersection(offset(polygon, -smaller_distance), hull)
            if len(joined_pieces) == 1:
                return joined_pieces
    return pieces


def image_height_and_width(sample: Sample) -> tuple[int, int]:
    """Return the height and width of a sample's `image`, whether or not it has been normalised yet."""
    image = unwrap(sample["image"])
    return image.shape[:2] if isinstance(image, np.ndarray) else tuple(image.shape[-2:])


def clip_to_pixels(
    polygons: list[np.ndarray], ignore_tags: np.ndarray, width: int, height: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the polygons clipped to an image, and an ignore tag for each resulting part.

    A polygon that cannot be clipped, or lies wholly outside the image, has its points clamped to the image
    and is marked as ignored.
    """
    clipped_polygons = []
    clipped_tags = []
    last_pixel = np.array([width - 1, height - 1], dtype=np.float64)
    for polygon, is_ignored in zip(polygons, ignore_tags, strict=True):
        parts = clip_polygon(polygon, width, height)
        for part in parts or [polygon]:
            clipped_polygons.append(np.minimum(np.maximum(part, 0), last_pixel))
            clipped_tags.append(is_ignored or not parts)
    return clipped_polygons, np.array(clipped_tags, dtype=bool)


@dataclass
class MakeSegDetectionData(Uint8Process):
    """Add `gt`, a map of the shrunk polygons, and `mask`, which is 0 on the pixels that the loss ignores.

    Args:
        min_text_size: A polygon whose bounding box has a side under this many pixels is ignored.
        shrink_ratio: The nearer this is to 1, the less the polygons shrink.
    """

    min_text_size: NonNegativeFloat = 8
    shrink_ratio: ShrinkRatio = 0.4

    input_keys = ("polygons", "ignore_tags")

    def apply_uint8(self, sample: Sample) -> Sample:
        """Return the sample with the target `gt`, of shape (1, H, W), and the loss `mask`, of shape (H, W).

        `gt` is 1 on each kernel, which is a polygon after shrinking. A polygon that leaves no kernel is
        marked as ignored, and `mask` is 0 on all ignored polygons. In training, the polygons are first
        clipped to the image.
        """
        height, width = image_height_and_width(sample)
        polygons = [np.asarray(polygon, dtype=np.float64) for polygon in sample["polygons"]]
        ignore_tags = np.array(sample["ignore_tags"], dtype=bool)
        is_training = sample.get("is_training", True)
        if is_training:
            polygons, ignore_tags = clip_to_pixels(polygons, ignore_tags, width, height)
        gt = np.zeros((height, width), dtype=np.uint8)
        mask = np.ones((height, width), dtype=np.uint8)
        for index, polygon in enumerate(polygons):
            shrunk_polygons = [] if ignore_tags[index] else self.shrink(polygon)
            if shrunk_polygons:
                cv2.fillPoly(gt, shrunk_polygons, (1,))
            else:
                cv2.fillPoly(mask, [polygon.astype(np.int32)], (0,))
                ignore_tags[index] = True
        if not is_training:
            # Ignoring tiny text in validation changes the scores. The DBNet authors' published scores rely on
            # it, so labrig does the same, and the measurer reports this count.
            sample["newly_ignored"] = int(ignore_tags.sum() - np.sum(sample["ignore_tags"]))
        sample.update(
            polygons=polygons, ignore_tags=ignore_tags, gt=Uint8Array(gt[None]), mask=Uint8Array(mask)
        )
        return sample

    def shrink(self, polygon: np.ndarray) -> list[np.ndarray]:
        """Return the outlines of the shrunk polygon, or [] if the polygon is too small or self-intersects."""
        xs, ys = polygon.T.tolist()
        if min(max(xs) - min(xs), max(ys) - min(ys)) < self.min_text_size or area(polygon) < 1:
            return []
        if len(polygon) > 3 and not shapely.is_valid(shapely.polygons(polygon)):
            return []
        return shrink_in_one_piece(polygon, margin(polygon, self.shrink_ratio))


@dataclass
class MakeBorderMap(Uint8Process):
    """Add `thresh_map`, which peaks on each outline, and `thresh_mask`, a map of the grown polygons.

    Args:
        shrink_ratio: The nearer this is to 1, the narrower the border is.
        thresh_min: The map's value away from outlines.
        thresh_max: The map's value on an outline.
    """

    shrink_ratio: ShrinkRatio = 0.4
    thresh_min: Fraction = 0.3
    thresh_max: Fraction = 0.7

    input_keys = ("polygons", "ignore_tags")

    @classmethod
    def objections(cls, arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection unless `thresh_min` is below `thresh_max`."""
        if arguments.get("thresh_min", cls.thresh_min) >= arguments.get("thresh_max", cls.thresh_max):
            yield Objection("thresh_min", "`thresh_min` is not below `thresh_max`", "try 0.3 and 0.7")

    def apply_uint8(self, sample: Sample) -> Sample:
        """Add the threshold target `thresh_map` and its loss mask `thresh_mask`. Skip ignored polygons."""
        thresh_map = np.full(image_height_and_width(sample), self.thresh_min, dtype=np.float32)
        thresh_mask = np.zeros(thresh_map.shape, dtype=np.uint8)
        for polygon, is_ignored in zip(sample["polygons"], sample["ignore_tags"], strict=True):
            if not is_ignored:
                self.draw_border(np.asarray(polygon, dtype=np.float64), thresh_map, thresh_mask)
        sample.update(thresh_map=thresh_map, thresh_mask=Uint8Array(thresh_mask))
        return sample

    def draw_border(self, polygon: np.ndarray, thresh_map: np.ndarray, thresh_mask: np.ndarray) -> None:
        """Draw one polygon into DBNet's threshold target and into its loss mask, in place.

        `thresh_mask` is set to 1 on the polygon grown by its `margin`. `thresh_map` is set to `thresh_max` on
        the outline, and falls linearly to `thresh_min` at that margin's distance from it. Where polygons
        overlap, the higher value is kept.
        """
        distance = margin(polygon, self.shrink_ratio)
        if not distance or not (rings := offset(polygon, distance)):
            return
        grown_polygon = max(rings, key=area) if len(rings) > 1 else rings[0]  # Any other rings are holes.
        cv2.fillPoly(thresh_mask, [grown_polygon], (1,))
        x, y, width, height = cv2.boundingRect(grown_polygon)
        left, right = (min(max(edge, 0), thresh_mask.shape[1]) for edge in (x, x + width))
        top, bottom = (min(max(edge, 0), thresh_mask.shape[0]) for edge in (y, y + height))
        # One array is reused: it holds distances, then nearness up to 1, and then the map's values.
        values = distance_to_outline(polygon, range(left, right), range(top, bottom), reach=distance)
        np.subtract(1, np.divide(values, distance, out=values), out=values)
        values *= self.thresh_max - self.thresh_min
        values += self.thresh_min
        window = thresh_map[top:bottom, left:right]
        np.maximum(window, values, out=window)
