"""Checking each image of a detection dataset against its labels, from its header alone."""

import logging
from collections.abc import Iterable, Iterator

from concern.errors import InputError
from data.detection.formats.regions import LabelledImage
from data.detection.orientation import OrientationChooser, Orientations
from data.files.defaults import DefaultChoices
from data.files.images import Header, Orientation, read_header, skip_or_refuse

log = logging.getLogger("labrig")


class ImageCheck:
    """A pass over a dataset's image headers, which finds the sizes, orientations and unreadable files.

    Exhaust the generator `keep_readable` before calling any other method.

    Args:
        orientation: The user's `orientation` key, or None to infer each rotated photo's orientation from its
            labels.
    """

    def __init__(self, orientation: Orientation | None) -> None:
        """Prepare to check images. `orientation` says if EXIF rotations apply, or is None to infer that."""
        self.orientation_chooser = OrientationChooser(orientation)
        self.headers: list[Header] = []
        self.read_errors: dict[int, str] = {}  # A key is the place of the image among all that are checked.
        self.size_mismatches: list[str] = []

    def keep_readable(self, labelled_images: Iterable[LabelledImage]) -> Iterator[LabelledImage]:
        """Yield the images whose headers can be read, with their labels converted to pixel coordinates.

        Unreadable files, and images whose size differs from the size in their label file, are recorded for
        `report`.
        """
        for labelled_image in labelled_images:
            try:
                header = read_header(labelled_image.image)
            except InputError as error:
                self.read_errors[len(self.headers) + len(self.read_errors)] = str(error)
                continue
            self.headers.append(header)
            width, height = header.size(self.orientation_chooser.add(labelled_image, header))
            if labelled_image.size and not labelled_image.fits_size(width, height):
                stated_width, stated_height = labelled_image.size
                self.size_mismatches.append(
                    f"{labelled_image.image} is {width} × {height}, "
                    f"but labelled at {stated_width} × {stated_height}"
                )
            yield labelled_image.in_pixels(width, height)

    def choose_orientations(self, defaults: DefaultChoices) -> Orientations:
        """Return whether to read each image `upright`, with its EXIF rotation applied, or as `stored`.

        If the user gave no `orientation`, the choice for each rotated photo is recorded in `defaults`, to be
        printed.
        """
        orientations = self.orientation_chooser.choose_all()
        if self.orientation_chooser.declared is None:
            for index, header in enumerate(self.headers):
                if header.is_turned:
                    defaults.record("orientation", orientations[index])
        return orientations

    def sizes(self, orientations: Orientations) -> list[tuple[int, int]]:
        """Return the width and height that each readable image has when it is read in its orientation."""
        return [header.size(orientations[index]) for index, header in enumerate(self.headers)]

    def report(self, missing_images: list[str], max_skipped: int) -> list[str]:
        """Warn of size mismatches between images and labels, and return the errors that stop the run.

        Up to `max_skipped` unreadable images cause only a warning. `missing_images` has a message for each
        image that was already found to be missing, and those images count as unreadable too.
        """
        if self.size_mismatches:
            log.warning(
                f"images whose size is not their labels': {len(self.size_mismatches)}; "
                f"{self.size_mismatches[0]}"
            )
        image_errors = [*missing_images, *self.read_errors.values()]
        if image_errors and not self.headers:
            return ["no image can be read: `image_dir` must be where their names start", *image_errors]
        return skip_or_refuse(image_errors, max_skipped)
