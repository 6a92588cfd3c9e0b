"""Finding the regions on pages: at the right scale, in reading order, and with a warning where one is due."""

import logging
import math
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from data.files.images import warn_if_dark
from experiment.tasks.detection.detector import Detector, Region
from experiment.tasks.documents.legibility import Legibility, measure_legibility
from experiment.tasks.documents.rescaling import (
    MUCH_REDUCED,
    ORDINARY_SCALES,
    DetectorPass,
    regions_at_best_scale,
)
from experiment.tasks.documents.sideways import is_sideways
from experiment.tasks.documents.tiling import detect_in_tiles
from structure.detection.reading_order import reading_order

log = logging.getLogger("labrig")

LARGEST_PASS = 4_200_000  # An input of the model with more pixels than this is cut into tiles.


class RegionFinder:
    """Runs a detector on pages. Threads may share one.

    Without `rescale`, every image is resized as the detector's processes say, whatever the size of its text.
    """

    def __init__(self, detector: Detector, rescale: bool) -> None:
        self.detector = detector
        self.rescale = rescale
        self.can_tile = detector.can_tile()
        self.legibility_lock = threading.Lock()
        self.is_measured = False
        self.measured_legibility: Legibility | None = None

    def find(
        self, images: Sequence[np.ndarray], names: Sequence[str], warn_if_sideways: bool = True
    ) -> list[list[Region]]:
        """Return the regions of each 8-bit BGR image in reading order.

        `names` are the files' names, or empty.
        """
        results = []
        for image, name, first_pass in zip(images, names, self.first_passes(images, names), strict=True):
            regions = self.ordered_regions(image, first_pass)
            self.warn_of_pixels(image, name or "the image", first_pass.scale)
            if warn_if_sideways:
                self.warn_if_sideways(image, name or "the image", regions)
            results.append(regions)
        return results

    def find_quietly(self, image: np.ndarray, name: str) -> list[Region]:
        """Return one image's regions as `find` does, but with no warning, for a page that was seen before."""
        return self.ordered_regions(image, *self.first_passes([image], [name]))

    def ordered_regions(self, image: np.ndarray, first_pass: DetectorPass) -> list[Region]:
        """Return an image's regions in reading order, from its first pass or from a better scale.

        Another scale is tried only with `rescale`.
        """
        regions = self.rescaled_regions(image, first_pass) if self.rescale else first_pass.regions
        return [regions[index] for index in reading_order([region.points for region in regions])]

    def first_passes(self, images: Sequence[np.ndarray], names: Sequence[str]) -> list[DetectorPass]:
        """Return a pass over each image at validation's scale.

        The passes that are sure to be needed are run here, in batches. Any other runs when its regions are
        asked for.
        """
        passes, batched_indices = [], []
        for index, (image, name) in enumerate(zip(images, names, strict=True)):
            height, width = image.shape[:2]
            size = self.detector.size_for(width, height)
            scale = size[1] / height
            if self.can_tile and math.prod(size) > LARGEST_PASS:
                passes.append(DetectorPass(scale, partial(detect_in_tiles, self.detector, image, size)))
                continue
            passes.append(DetectorPass(scale, partial(self.detect_whole, image, name)))
            if scale <= ORDINARY_SCALES[1] or not (self.rescale and self.legibility()):
                batched_indices.append(index)
        batched_images = [images[index] for index in batched_indices]
        results = self.detector.find(batched_images, names=[names[index] for index in batched_indices])
        for index, regions in zip(batched_indices, results, strict=True):
            passes[index] = DetectorPass(passes[index].scale, regions.copy)
        return passes

    def detect_whole(self, image: np.ndarray, name: str) -> list[Region]:
        """Return the regions that the detector finds in an image at validation's scale, without tiles."""
        return self.detector.find([image], names=[name])[0]

    def rescaled_regions(self, image: np.ndarray, first_pass: DetectorPass) -> list[Region]:
        """Return an image's regions at the scale that suits its text.

        If the sizes of text that the detector finds cannot be measured, they are those of the first pass.
        """
        legibility = self.legibility()
        if legibility is None:
            return first_pass.regions
        return regions_at_best_scale(self.detector, image, first_pass, legibility)

    def legibility(self) -> Legibility | None:
        """Return the sizes of text that the detector finds, or None if they cannot be measured.

        This measures once.
        """
        with self.legibility_lock:
            if self.can_tile and not self.is_measured:
                self.measured_legibility = measure_legibility(self.detector)
                self.is_measured = True
            return self.measured_legibility

    def warn_of_pixels(self, image: np.ndarray, name: str, scale: float) -> None:
        """Warn if the image is almost black, or if `scale` reduces it much and rescaling is impossible."""
        warn_if_dark(image, name)
        if self.rescale and scale < MUCH_REDUCED and not self.legibility():
            log.warning(
                f"{name} was reduced {1 / scale:.0f} times, so small text may be lost. "
                "This model cannot be rescaled by the size of the text; choose a size with --image-short-side"
            )

    def warn_if_sideways(self, image: np.ndarray, name: str, regions: list[Region]) -> None:
        """Warn if the detector finds clearly more lines than `regions` with the page turned by 90 degrees."""
        find_outlines = partial(self.rescaled_outlines, name=name)
        if not is_sideways(image, [region.points for region in regions], find_outlines):
            return
        # A size that was forced may be all that hid the lines.
        if self.rescale or is_sideways(image, find_outlines(image), find_outlines):
            log.warning(f"{name} seems to lie on its side, so its regions are unreliable; turn it upright")

    def rescaled_outlines(self, image: np.ndarray, name: str) -> list[np.ndarray]:
        """Return an image's outlines at the scale that suits its text, even without `rescale`."""
        (first_pass,) = self.first_passes([image], [name])
        return [region.points for region in self.rescaled_regions(image, first_pass)]
