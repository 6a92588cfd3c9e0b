"""Whether labels were made on an image's stored pixels, or on the image as its rotation tag turns it."""

import logging
from pathlib import Path

import numpy as np

from data.detection.formats.regions import LabelledImage
from data.files.images import Header, Orientation

log = logging.getLogger("labrig")

WAYS: tuple[Orientation, ...] = ("stored", "upright")
OVERSHOOT = 1.05  # labels often pass an image's edge a little


class Orientations:
    """How to read each image of a dataset. `add` every image in order, and then `settle`."""

    def __init__(self, asked: Orientation | None) -> None:
        self.asked = asked
        self.upright = bytearray()
        self.evident: set[Orientation] = set()  # the ways that the labels of any image have shown
        self.doubtful: dict[int, Path] = {}

    def __getitem__(self, index: int) -> Orientation:
        return "upright" if self.upright[index] else "stored"

    def add(self, item: LabelledImage, header: Header) -> Orientation:
        way = self.asked or (self.judge(item, header) if header.turned else "stored")
        self.upright.append(way == "upright")
        return way

    def judge(self, item: LabelledImage, header: Header) -> Orientation:
        if item.tool == "TD500":  # only that benchmark writes the format
            return "stored"
        way = evident_way(item, header)
        # OpenCV and Pillow both turn a TIFF unasked, so tools that are built on them show it upright.
        # Fractions fit either way, and both Label Studio and YOLO's loader turn photos.
        if item.tool == "LabelMe" or item.relative or header.format == "TIFF":
            return way or "upright"
        if way:
            self.evident.add(way)
            return way
        if item.regions:
            self.doubtful[len(self.upright)] = item.image
        # These formats' labellers show photos upright. The benchmarks were labelled on the stored pixels.
        return "upright" if item.tool in ("PaddleOCR", "CVAT", "VOC") else "stored"

    def settle(self) -> None:
        """Images in doubt follow the others, if those agree."""
        if len(self.evident) == 1:
            for index in self.doubtful:
                self.upright[index] = "upright" in self.evident
        for index, image in list(self.doubtful.items())[:1]:
            log.warning(
                f"images with an EXIF rotation, whose labels may be for either way up: {len(self.doubtful)}; "
                f"{image} is read {self[index]}. Set `orientation` to `stored` or `upright`"
            )
        self.doubtful.clear()


def evident_way(item: LabelledImage, header: Header) -> Orientation | None:
    """The only way in which the labels lie on the image, or else in which it has the size that they state."""
    stated = [way for way in WAYS if header.size(way) == item.size]
    if item.size and not stated:
        return None  # the image was resized after it was labelled
    extent = np.max([(0, 0), *(region.polygon.max(axis=0) for region in item.regions)], axis=0)
    fitting = [way for way in WAYS if (extent <= np.multiply(header.size(way), OVERSHOOT)).all()]
    return next((ways[0] for ways in (fitting, stated) if len(ways) == 1), None)
