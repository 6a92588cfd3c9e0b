"""From pages' pixels to their regions: at the right scale, in reading order, and with any warning."""

import logging
import math
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from data.files.images import warn_if_dark
from experiment.tasks.detection.detector import Detector, Region
from experiment.tasks.documents.legibility import Legibility
from experiment.tasks.documents.rescaling import MUCH_REDUCED, ORDINARY, Look, rescaled
from experiment.tasks.documents.sideways import is_sideways
from experiment.tasks.documents.tiling import detect_at
from structure.detection.reading_order import reading_order

log = logging.getLogger("labrig")

LARGEST_PASS = 4_200_000  # pixels of the model's input; more are tiled


class Finder:
    """Threads may share one. Without `rescale`, every image is resized as the detector's processes say."""

    def __init__(self, detector: Detector, rescale: bool) -> None:
        self.detector, self.rescale = detector, rescale
        self.can_tile = detector.can_tile()
        self.measuring, self.is_measured = threading.Lock(), False
        self.measured: Legibility | None = None

    def find(
        self, images: Sequence[np.ndarray], names: Sequence[str], warn_if_sideways: bool = True
    ) -> list[list[Region]]:
        results = []
        for image, name, first in zip(images, names, self.first_looks(images, names), strict=True):
            results.append(self.chosen_regions(image, first))
            self.warn_of_pixels(image, name or "the image", first)
            if warn_if_sideways:
                self.warn_if_sideways(image, name or "the image", results[-1])
        return results

    def regions_of(self, image: np.ndarray, name: str) -> list[Region]:
        """As `find` gives them, but with no warning, for another look at the same page."""
        return self.chosen_regions(image, *self.first_looks([image], [name]))

    def chosen_regions(self, image: np.ndarray, first: Look) -> list[Region]:
        regions = self.best_regions(image, first) if self.rescale else first.regions
        return [regions[index] for index in reading_order([one.points for one in regions])]

    def first_looks(self, images: Sequence[np.ndarray], names: Sequence[str]) -> list[Look]:
        """At validation's scale. Those that are sure to be needed are run together, the rest on demand."""
        looks, together = [], []
        for index, (image, name) in enumerate(zip(images, names, strict=True)):
            height, width = image.shape[:2]
            size = self.detector.size_for(width, height)
            scale = size[1] / height
            if self.can_tile and math.prod(size) > LARGEST_PASS:
                looks.append(Look(scale, partial(detect_at, self.detector, image, size)))
                continue
            looks.append(Look(scale, partial(self.in_one_pass, image, name)))
            if scale <= ORDINARY[1] or not (self.rescale and self.legibility()):
                together.append(index)
        found = self.detector.find([images[one] for one in together], names=[names[one] for one in together])
        for index, regions in zip(together, found, strict=True):
            looks[index].found = regions
        return looks

    def in_one_pass(self, image: np.ndarray, name: str) -> list[Region]:
        return self.detector.find([image], names=[name])[0]

    def best_regions(self, image: np.ndarray, first: Look) -> list[Region]:
        legibility = self.legibility()
        return rescaled(self.detector, image, first, legibility) if legibility else first.regions

    def legibility(self) -> Legibility | None:
        with self.measuring:
            if self.can_tile and not self.is_measured:
                self.measured, self.is_measured = Legibility.of(self.detector), True
            return self.measured

    def warn_of_pixels(self, image: np.ndarray, name: str, first: Look) -> None:
        warn_if_dark(image, name)
        if self.rescale and first.scale < MUCH_REDUCED and not self.legibility():
            log.warning(
                f"{name} was reduced {1 / first.scale:.0f} times, so small text may be lost. "
                "This model cannot be rescaled by the size of the text; choose a size with --image-short-side"
            )

    def warn_if_sideways(self, image: np.ndarray, name: str, regions: list[Region]) -> None:
        find = partial(self.outlines, name=name)
        seems_sideways = is_sideways(image, [one.points for one in regions], find)
        # A size that was forced may be all that hid the lines.
        if seems_sideways and (self.rescale or is_sideways(image, find(image), find)):
            log.warning(f"{name} seems to lie on its side, so its regions are unreliable; turn it upright")

    def outlines(self, image: np.ndarray, name: str) -> list[np.ndarray]:
        (first,) = self.first_looks([image], [name])
        return [one.points for one in self.best_regions(image, first)]
