"""Cutting a training image down to the model's input size."""

import math
from typing import Any

import cv2
import numpy as np
from pydantic import PositiveInt

from concern.config.bounds import Fraction, Side
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample
from data.detection.clipping import clipped, polys_on_image
from data.detection.sample import as_points, moved
from data.processes.warp import Geometric, Warp


class RandomCropData(Geometric):
    """Crop along edges that cut no text, scale the crop to fit `size`, and pad it with zeros.

    Args:
        size: Width and height.
        max_tries: Crops to try before taking the whole image.
        min_crop_side_ratio: The least share of each side that a crop spans.
    """

    def __init__(
        self,
        size: tuple[Side, Side] = (512, 512),
        max_tries: PositiveInt = 50,
        min_crop_side_ratio: Fraction = 0.1,
    ) -> None:
        self.size = size
        self.max_tries = max_tries
        self.min_crop_side_ratio = min_crop_side_ratio

    def compose(self, sample: Sample) -> Sample:
        polys = polys_on_image(sample)
        image = Warp.of(sample["image"])
        cared_for = bounding_boxes([poly for poly in polys if not poly["ignore"]])
        left, top, right, bottom = crop = self.choose(cared_for, image.width, image.height, sample["rng"])
        scale = min(self.size[0] / (right - left), self.size[1] / (bottom - top))
        width, height = max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1)
        matrix = scaling(scale, scale) @ translation(-left, -top)
        pixels = image.then(matrix, width, height).draw()
        margins = (0, self.size[1] - height, 0, self.size[0] - width)
        sample["image"] = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=(0, 0, 0))
        sample["polys"] = clipped(moved(within(polys, crop), matrix), width, height)
        return sample

    def choose(self, boxes: np.ndarray, width: int, height: int, rng: np.random.Generator) -> tuple[int, ...]:
        xs, ys = cuts_between_text(boxes[:, 0::2], width), cuts_between_text(boxes[:, 1::2], height)
        if len(xs) == 0 or len(ys) == 0:
            return 0, 0, width, height
        for _ in range(self.max_tries):
            (left, right), (top, bottom) = random_span(xs, rng), random_span(ys, rng)
            share = min((right - left) / width, (bottom - top) / height)
            crop = (left, top, right, bottom)
            if share > 0 and share >= self.min_crop_side_ratio and overlapping(boxes, crop).any():
                return crop
        return 0, 0, width, height


class RandomWindow(Geometric):
    """Take a window of `size` without scaling, and cut the polygons at its edges. Suits dense pages.

    Args:
        size: Width and height.
        on_text: The share of windows that are placed over some text; the rest fall anywhere.
    """

    def __init__(self, size: tuple[Side, Side], on_text: Fraction = 0.9) -> None:
        self.size = size
        self.on_text = on_text

    def compose(self, sample: Sample) -> Sample:
        polys, rng = polys_on_image(sample), sample["rng"]
        image = Warp.of(sample["image"])
        slack = np.subtract((image.width, image.height), self.size)
        corner = rng.random(2) * slack
        cared_for = [poly for poly in polys if not poly["ignore"]]
        if cared_for and rng.random() < self.on_text:
            centre = as_points(cared_for[rng.integers(len(cared_for))]["points"]).mean(axis=0)
            corner = np.clip(centre - rng.random(2) * self.size, np.minimum(slack, 0), np.maximum(slack, 0))
        left, top = corner.round()
        matrix = translation(-left, -top)
        inside = moved(within(polys, (left, top, left + self.size[0], top + self.size[1])), matrix)
        sample["polys"] = clipped(inside, *self.size)
        sample["image"] = image.then(matrix, *self.size).draw()
        return sample


def random_span(places: np.ndarray, rng: np.random.Generator) -> list[int]:
    return sorted(places[rng.integers(len(places), size=2)].tolist())


def bounding_boxes(polys: list[dict[str, Any]]) -> np.ndarray:
    """Left, top, right and bottom of each."""
    if not polys:
        return np.empty((0, 4))
    outlines = [as_points(poly["points"]) for poly in polys]
    points, starts = np.concatenate(outlines), np.cumsum([0, *map(len, outlines[:-1])])
    return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])


def overlapping(boxes: np.ndarray, box: tuple[float, ...]) -> np.ndarray:
    return np.logical_and.reduce((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2]), axis=1)


def within(polys: list[dict[str, Any]], box: tuple[float, ...]) -> list[dict[str, Any]]:
    return [polys[index] for index in np.flatnonzero(overlapping(bounding_boxes(polys), box))]


def cuts_between_text(spans: np.ndarray, length: int) -> np.ndarray:
    """The positions from 0 to `length` that lie inside no span."""
    clear = np.ones(length + 1, dtype=bool)
    for start, end in spans.tolist():
        clear[max(math.floor(start) + 1, 0) : max(math.ceil(end), 0)] = False
    return np.flatnonzero(clear)
