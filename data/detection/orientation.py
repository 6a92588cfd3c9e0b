"""Deciding whether labels were drawn on a photo's stored pixels, or after its EXIF rotation was applied."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.detection.formats.regions import LabelledImage
from data.files.images import Header, Orientation

BOTH_ORIENTATIONS: tuple[Orientation, ...] = ("stored", "upright")
OVERSHOOT = 1.05  # Labels often extend slightly beyond an image's edge, so sizes get this tolerance.
# The tools that write these formats show photos this way. Other formats come from tools of both kinds.
USUAL_ORIENTATIONS: dict[str | None, Orientation] = {
    "paddleocr": "upright",
    "cvat": "upright",
    "voc": "upright",
    "doctr": "stored",
}


@dataclass(frozen=True)
class Orientations:
    """The orientation, "upright" or "stored", of each image of a dataset by index, in one byte per image."""

    is_upright: bytes

    def __getitem__(self, index: int) -> Orientation:
        return "upright" if self.is_upright[index] else "stored"


class OrientationChooser:
    """Chooses for each image of a dataset whether its EXIF rotation is applied.

    Call `add` for every image in order, and then `choose_all`.

    Args:
        declared: The user's `orientation` key. With None, each rotated photo's orientation is inferred from
            its labels.
    """

    def __init__(self, declared: Orientation | None) -> None:
        """Start with no images. `declared` is the user's choice on EXIF rotation, or None to infer it."""
        self.declared = declared
        self.is_upright = bytearray()
        self.proven_orientations: set[Orientation] = set()  # Each is the only fit for some photo's labels.
        self.unproven_images: dict[int, Path] = {}  # The labels of these photos fit either way.
        self.doubtful_images: list[Path] = []  # Nor does the format of these unproven photos settle it.

    def add(self, labelled_image: LabelledImage, header: Header) -> Orientation:
        """Add the next image, and return its orientation. `choose_all` may revise an ambiguous one."""
        if self.declared:
            orientation = self.declared
        elif header.is_turned:
            orientation = self.infer_orientation(labelled_image, header)
        else:
            orientation = "stored"
        self.is_upright.append(orientation == "upright")
        return orientation

    def infer_orientation(self, labelled_image: LabelledImage, header: Header) -> Orientation:
        """Return the orientation in which a photo with an EXIF rotation was probably labelled.

        That is the only orientation that its labels fit, or else the usual one for their format. The
        evidence, or the lack of it, is recorded for `choose_all`.
        """
        if labelled_image.format == "td500":  # Only that benchmark writes this format.
            return "stored"
        proven_orientation = find_proven_orientation(labelled_image, header)
        # OpenCV and Pillow always rotate a TIFF, so tools that are built on them show it upright.
        # Relative coordinates fit either way, and both Label Studio and YOLO's loader rotate photos.
        is_rotated_by_tool = labelled_image.is_relative and labelled_image.format != "doctr"
        if labelled_image.format == "labelme" or is_rotated_by_tool or header.format == "TIFF":
            return proven_orientation or "upright"
        if proven_orientation:
            self.proven_orientations.add(proven_orientation)
            return proven_orientation
        if labelled_image.regions:
            self.unproven_images[len(self.is_upright)] = labelled_image.image
            if labelled_image.format not in USUAL_ORIENTATIONS:
                self.doubtful_images.append(labelled_image.image)
        return USUAL_ORIENTATIONS.get(labelled_image.format, "stored")

    def choose_all(self) -> Orientations:
        """Return the final orientation of every image.

        If all photos with unambiguous labels have the same orientation, the ambiguous photos get it too.
        """
        is_upright = self.is_upright.copy()
        if len(self.proven_orientations) == 1:
            for index in self.unproven_images:
                is_upright[index] = "upright" in self.proven_orientations
        return Orientations(bytes(is_upright))

    def problems(self) -> list[str]:
        """Return a message if nothing shows which way up some photos were labelled, and otherwise none."""
        if not self.doubtful_images or len(self.proven_orientations) == 1:
            return []
        return [
            "images with an EXIF rotation, whose labels may be for either way up: "
            f"{len(self.doubtful_images)}, such as {self.doubtful_images[0]}. Set `orientation` to `upright` "
            "if they were labelled as a viewer shows them, and otherwise to `stored`"
        ]


def find_proven_orientation(labelled_image: LabelledImage, header: Header) -> Orientation | None:
    """Return the only orientation in which the labels fit inside the photo, or None if that is ambiguous.

    If they fit in both orientations or in neither, the image size in the label file decides, if it matches
    exactly one orientation.
    """
    stated_size = labelled_image.size
    matching_size = [
        orientation for orientation in BOTH_ORIENTATIONS if header.size(orientation) == stated_size
    ]
    if stated_size and not matching_size:
        return None  # The image was resized after it was labelled.
    extent = labelled_image.extent()
    fitting_labels = [
        orientation
        for orientation in BOTH_ORIENTATIONS
        if (extent <= np.multiply(header.size(orientation), OVERSHOOT)).all()
    ]
    if len(fitting_labels) == 1:
        return fitting_labels[0]
    if len(matching_size) == 1:
        return matching_size[0]
    return None
