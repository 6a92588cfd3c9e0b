"""Weights for the few pixels that decide whether a region is found."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field, PositiveInt

from concern.imaging.uint8_array import Uint8Array
from concern.roles import Sample
from data.processes.uint8 import Uint8Process

Weight = Annotated[float, Field(ge=1)]

ORDINARY_SHAPE = 2.5  # width over height; a region that is narrower weighs more
SURROUND = 2  # pixels


@dataclass(kw_only=True)
class EmphasizeMask(Uint8Process):
    """Raise `mask` on short regions, and in the gaps between neighbours along a level line.

    A score counts a lone digit as it does a whole line, while a loss counts their pixels.

    Args:
        short: The most that a short region weighs.
        gap: What a gap weighs. Higher, more lines are split; lower, more are joined.
        widest_gap: In pixels, between the shrunk regions.
    """

    short: Weight = 4
    gap: Weight = 2
    widest_gap: PositiveInt = 40

    needs = ("gt", "mask", "polygons", "ignore_tags")

    def apply_uint8(self, sample: Sample) -> Sample:
        gt, mask = (
            one.values if isinstance(one, Uint8Array) else one for one in (sample["gt"], sample["mask"])
        )
        weights = np.ones(mask.shape, dtype=np.float32)
        for polygon, ignored in zip(sample["polygons"], sample["ignore_tags"], strict=True):
            if not ignored:
                self.draw_if_short(polygon, weights)
        bridge = np.ones((1, self.widest_gap // 2 * 2 + 1), dtype=np.uint8)  # an even one would shift the map
        weights[cv2.morphologyEx(gt[0], cv2.MORPH_CLOSE, bridge) > gt[0]] = self.gap
        sample["mask"] = weights * mask
        return sample

    def draw_if_short(self, polygon: np.ndarray, weights: np.ndarray) -> None:
        start, end = polygon.min(axis=0), polygon.max(axis=0)
        width, height = end - start
        weight = min(self.short, ORDINARY_SHAPE * height / max(width, 1))
        is_cut = start.min() <= 0 or (end + 1 >= weights.shape[::-1]).any()  # perhaps from a long line
        if weight > 1 and not is_cut:
            centre, sides, angle = cv2.minAreaRect(polygon.astype(np.float32))
            box = cv2.boxPoints((centre, [side + 2 * SURROUND for side in sides], angle))
            cv2.fillPoly(weights, [box.round().astype(np.int32)], (weight,))
