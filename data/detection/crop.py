"""Cropping a training image to the model's input size."""

import math

import cv2
import numpy as np
from pydantic import PositiveInt

from concern.config.bounds import Fraction, Side
from concern.imaging.geometry import scaling, translation
from concern.roles import Sample
from data.detection.clipping import clip_polys, polys_on_image
from data.detection.sample import Poly, as_points, transform_polys
from data.processes.warp import Geometric, Warp


class RandomCropData(Geometric):
    """Crop along edges that cut no text, scale the crop to fit `size`, and pad it with zeros.

    Args:
        size: The width and height of the result.
        max_tries: How many random crops are tried before falling back to the whole image.
        min_crop_side_ratio: The minimum fraction of the image's width and height that a crop must span.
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
        """Replace `image` with a random crop, scaled and padded to `size`, and transform `polys` to match."""
        polys = polys_on_image(sample)
        image = Warp.of(sample["image"])
        text_boxes = bounding_boxes([poly for poly in polys if not poly["ignore"]])
        crop = self.choose_crop(text_boxes, image.width, image.height, sample["rng"])
        left, top, right, bottom = crop
        scale = min(self.size[0] / (right - left), self.size[1] / (bottom - top))
        width, height = max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1)
        matrix = scaling(scale, scale) @ translation(-left, -top)
        pixels = image.then(matrix, width, height).draw()
        padding = (0, self.size[1] - height, 0, self.size[0] - width)
        sample["image"] = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_CONSTANT, value=(0, 0, 0))
        sample["polys"] = clip_polys(transform_polys(polys_overlapping(polys, crop), matrix), width, height)
        return sample

    def choose_crop(
        self, text_boxes: np.ndarray, width: int, height: int, rng: np.random.Generator
    ) -> tuple[int, int, int, int]:
        """Return the (left, top, right, bottom) of a random crop that contains text and cuts through none.

        `text_boxes` has the same four numbers for each text region. If `max_tries` attempts find no such crop
        that is large enough, the crop is the whole image.
        """
        xs = positions_outside_spans(text_boxes[:, 0::2], width)
        ys = positions_outside_spans(text_boxes[:, 1::2], height)
        if len(xs) == 0 or len(ys) == 0:
            return 0, 0, width, height
        for _ in range(self.max_tries):
            left, right = sample_two_positions(xs, rng)
            top, bottom = sample_two_positions(ys, rng)
            side_ratio = min((right - left) / width, (bottom - top) / height)
            crop = (left, top, right, bottom)
            if (
                side_ratio > 0
                and side_ratio >= self.min_crop_side_ratio
                and overlap_mask(text_boxes, crop).any()
            ):
                return crop
        return 0, 0, width, height


class RandomWindow(Geometric):
    """Crop a window of `size` without scaling, and clip the polygons to it. This suits dense pages.

    Args:
        size: The width and height of the window.
        on_text: The fraction of windows that are placed over some text. The rest are placed anywhere.
    """

    def __init__(self, size: tuple[Side, Side], on_text: Fraction = 0.9) -> None:
        """Store the window's (width, height), and `on_text`, the fraction of windows placed over text."""
        self.size = size
        self.on_text = on_text

    def compose(self, sample: Sample) -> Sample:
        """Replace the sample's `image` with a random window of it, and clip its `polys` to that window."""
        polys = polys_on_image(sample)
        image = Warp.of(sample["image"])
        rng = sample["rng"]
        slack = np.subtract((image.width, image.height), self.size)  # Negative if the window is larger.
        corner = rng.random(2) * slack
        text_polys = [poly for poly in polys if not poly["ignore"]]
        if text_polys and rng.random() < self.on_text:
            centre = as_points(text_polys[rng.integers(len(text_polys))]["points"]).mean(axis=0)
            corner = np.clip(centre - rng.random(2) * self.size, np.minimum(slack, 0), np.maximum(slack, 0))
        left, top = corner.round()
        matrix = translation(-left, -top)
        visible_polys = polys_overlapping(polys, (left, top, left + self.size[0], top + self.size[1]))
        sample["polys"] = clip_polys(transform_polys(visible_polys, matrix), *self.size)
        sample["image"] = image.then(matrix, *self.size).draw()
        return sample


def sample_two_positions(positions: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Return two random items of `positions`, the smaller first. They may be the same."""
    return sorted(positions[rng.integers(len(positions), size=2)].tolist())


def bounding_boxes(polys: list[Poly]) -> np.ndarray:
    """Return the (left, top, right, bottom) of each polygon label, as an array of shape (n, 4)."""
    if not polys:
        return np.empty((0, 4))
    outlines = [as_points(poly["points"]) for poly in polys]
    points = np.concatenate(outlines)
    starts = np.cumsum([0, *map(len, outlines[:-1])])
    return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])


def overlap_mask(boxes: np.ndarray, window: tuple[float, ...]) -> np.ndarray:
    """Return whether each of `boxes` overlaps `window`. All are given as left, top, right and bottom."""
    return np.logical_and.reduce((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2]), axis=1)


def polys_overlapping(polys: list[Poly], window: tuple[float, ...]) -> list[Poly]:
    """Return those `polys` whose bounding box overlaps `window`, which is left, top, right and bottom."""
    return [polys[index] for index in np.flatnonzero(overlap_mask(bounding_boxes(polys), window))]


def positions_outside_spans(spans: np.ndarray, length: int) -> np.ndarray:
    """Return the integers from 0 to `length` that lie strictly inside none of the (start, end) `spans`.

    The spans are the extents of the text boxes along one axis, so a crop's edge at one of the returned
    positions cuts through no text.
    """
    is_free = np.ones(length + 1, dtype=bool)
    for start, end in spans.tolist():
        is_free[max(math.floor(start) + 1, 0) : max(math.ceil(end), 0)] = False
    return np.flatnonzero(is_free)
