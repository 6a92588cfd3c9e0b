"""Deciding whether labels were drawn on a photo's stored pixels, or on the photo as its EXIF tag turns it."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.detection.formats.regions import LabelledImage
from data.files.images import Header, Orientation

log = logging.getLogger("labrig")

BOTH_ORIENTATIONS: tuple[Orientation, ...] = ("stored", "upright")
OVERSHOOT = 1.05  # Labels often pass an image's edge a little.
# The tools that write these formats show photos upright. The benchmarks were labelled on the stored pixels.
USUALLY_UPRIGHT_FORMATS = ("paddleocr", "cvat", "voc")


@dataclass(frozen=True)
class Orientations:
    """The way up in which each image of a dataset is read, by index. It takes a byte for each image."""

    is_upright: bytes

    def __getitem__(self, index: int) -> Orientation:
        return "upright" if self.is_upright[index] else "stored"


class OrientationChooser:
    """Chooses the way up of each image of a dataset. `add` every image in order, and then call `choose_all`.

    Args:
        declared: The user's `orientation` key. With None, each rotated photo is judged by its labels.
    """

    def __init__(self, declared: Orientation | None) -> None:
        self.declared = declared
        self.is_upright = bytearray()
        self.proven_orientations: set[Orientation] = set()  # The labels of some photo fit only this way.
        self.unproven_images: dict[int, Path] = {}  # The labels of these photos fit either way.

    def add(self, labelled_image: LabelledImage, header: Header) -> Orientation:
        """Add the next image, and return its orientation. `choose_all` may change one that is in doubt."""
        if self.declared:
            orientation = self.declared
        elif header.is_turned:
            orientation = self.judge_rotated_photo(labelled_image, header)
        else:
            orientation = "stored"
        self.is_upright.append(orientation == "upright")
        return orientation

    def judge_rotated_photo(self, labelled_image: LabelledImage, header: Header) -> Orientation:
        """Return the orientation that a photo's labels prove, or else the one that is usual for their format.

        It also notes what the labels prove, or that they prove nothing, for `choose_all`.
        """
        if labelled_image.format == "td500":  # Only that benchmark writes this format.
            return "stored"
        proven_orientation = find_proven_orientation(labelled_image, header)
        # OpenCV and Pillow both turn a TIFF unasked, so tools that are built on them show it upright.
        # Fractions fit either way, and both Label Studio and YOLO's loader turn photos.
        if labelled_image.format == "labelme" or labelled_image.is_relative or header.format == "TIFF":
            return proven_orientation or "upright"
        if proven_orientation:
            self.proven_orientations.add(proven_orientation)
            return proven_orientation
        if labelled_image.regions:
            self.unproven_images[len(self.is_upright)] = labelled_image.image
        return "upright" if labelled_image.format in USUALLY_UPRIGHT_FORMATS else "stored"

    def choose_all(self) -> Orientations:
        """Return the final orientation of every image, with a warning if the labels of some fit either way.

        Such photos follow the photos whose labels prove an orientation, if those all prove the same.
        """
        is_upright = self.is_upright.copy()
        if len(self.proven_orientations) == 1:
            for index in self.unproven_images:
                is_upright[index] = "upright" in self.proven_orientations
        orientations = Orientations(bytes(is_upright))
        if self.unproven_images:
            index = min(self.unproven_images)
            log.warning(
                "images with an EXIF rotation, whose labels may be for either way up: "
                f"{len(self.unproven_images)}; {self.unproven_images[index]} is read {orientations[index]}. "
                "Set `orientation` to `stored` or `upright`"
            )
        return orientations


def find_proven_orientation(labelled_image: LabelledImage, header: Header) -> Orientation | None:
    """Return the only orientation in which the labels lie on the photo, or None if that cannot be told.

    If they lie on it both ways or neither, it is the only one in which the photo has the size they state.
    """
    stated_size = labelled_image.size
    with_stated_size = [way_up for way_up in BOTH_ORIENTATIONS if header.size(way_up) == stated_size]
    if stated_size and not with_stated_size:
        return None  # The image was resized after it was labelled.
    extent = np.max([(0, 0), *(region.polygon.max(axis=0) for region in labelled_image.regions)], axis=0)
    holding_all_labels = [
        way_up
        for way_up in BOTH_ORIENTATIONS
        if (extent <= np.multiply(header.size(way_up), OVERSHOOT)).all()
    ]
    if len(holding_all_labels) == 1:
        return holding_all_labels[0]
    if len(with_stated_size) == 1:
        return with_stated_size[0]
    return None
