"""Higher loss weights for the few pixels that decide whether a region is found."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field, PositiveInt

from concern.imaging.uint8_array import unwrap
from concern.roles import Sample
from data.processes.uint8 import Uint8Process

Weight = Annotated[float, Field(ge=1)]

ORDINARY_ASPECT_RATIO = 2.5  # A region with a smaller width / height gets a higher weight.
SURROUND = 2  # A short region's weight also applies to this many pixels around it.


@dataclass(kw_only=True)
class EmphasizeMask(Uint8Process):
    """Increase the loss weight `mask` on short regions, and in the horizontal gaps between regions.

    The F-measure counts a single digit as much as a whole line, but the loss counts pixels, so it would
    neglect the digit.

    Args:
        short: The highest weight that a short region gets.
        gap: The weight of a gap. A higher weight makes the model split more lines, and a lower one makes it
            merge more.
        widest_gap: The widest gap between two shrunk regions that gets that weight, in pixels.
    """

    short: Weight = 4
    gap: Weight = 2
    widest_gap: PositiveInt = 40

    input_keys = ("gt", "mask", "polygons", "ignore_tags")

    def apply_uint8(self, sample: Sample) -> Sample:
        """Return the sample with its `mask` multiplied by the weights of short regions and of gaps."""
        shrunk_text = unwrap(sample["gt"])[0]
        mask = unwrap(sample["mask"])
        weights = np.ones(mask.shape, dtype=np.float32)
        for polygon, is_ignored in zip(sample["polygons"], sample["ignore_tags"], strict=True):
            if not is_ignored:
                self.emphasize_if_short(polygon, weights)
        # A morphological closing with a horizontal bar fills the gaps. A bar of even length would also shift
        # the map.
        bar = np.ones((1, self.widest_gap // 2 * 2 + 1), dtype=np.uint8)
        weights[cv2.morphologyEx(shrunk_text, cv2.MORPH_CLOSE, bar) > shrunk_text] = self.gap
        sample["mask"] = weights * mask
        return sample

    def emphasize_if_short(self, polygon: np.ndarray, weights: np.ndarray) -> None:
        """If a polygon is narrow for its height, paint a loss weight above 1 over it in `weights`, in place.

        The narrower the polygon, the higher the weight, up to `short`. A polygon that touches the image's
        edge is skipped, since it may be the cropped end of a long line.
        """
        top_left, bottom_right = polygon.min(axis=0), polygon.max(axis=0)
        width, height = bottom_right - top_left
        weight = min(self.short, ORDINARY_ASPECT_RATIO * height / max(width, 1))
        touches_edge = top_left.min() <= 0 or (bottom_right + 1 >= weights.shape[::-1]).any()
        if weight > 1 and not touches_edge:
            centre, sides, angle = cv2.minAreaRect(polygon.astype(np.float32))
            box = cv2.boxPoints((centre, [side + 2 * SURROUND for side in sides], angle))
            cv2.fillPoly(weights, [box.round().astype(np.int32)], (weight,))
