"""Checking each image of a detection dataset against its labels, from its header alone."""

from collections.abc import Iterable, Iterator

import numpy as np

from concern.errors import InputError
from data.detection.formats.regions import LabelledImage
from data.detection.orientation import OVERSHOOT, OrientationChooser, Orientations
from data.files.defaults import DefaultChoices
from data.files.images import Header, Orientation, read_header, skip_or_refuse


class ImageCheck:
    """A pass over a dataset's image headers, which finds the sizes, orientations and unreadable files.

    Exhaust the generator `keep_readable` before calling any other method.

    Args:
        orientation: The user's `orientation` key, or None to infer each rotated photo's orientation from its
            labels.
        scale_labels: The user's key of that name, or None to infer it for each image that needs it.
        defaults: Records what is inferred, so that it is printed.
    """

    def __init__(
        self, orientation: Orientation | None, scale_labels: bool | None, defaults: DefaultChoices
    ) -> None:
        self.scale_labels = scale_labels
        self.defaults = defaults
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
            if labelled_image.regions and not labelled_image.fits_size(width, height):
                labelled_image = self.settle_size(labelled_image, width, height)
            yield labelled_image.in_pixels(width, height)

    def settle_size(self, labelled_image: LabelledImage, width: int, height: int) -> LabelledImage:
        """Return the labels of an image that does not have the size which they state.

        Either the image was resized after it was labelled, and the labels must be scaled with it, or the
        stated size is wrong. By default, labels that fit only the image stay as they are, and others are
        scaled if the image has kept its proportions. Anything else is recorded for `report`.
        """
        assert labelled_image.size
        is_scaled = self.scale_labels
        if is_scaled is None:
            extent = labelled_image.extent() / OVERSHOOT
            if np.any(extent > labelled_image.size) and np.all(extent <= (width, height)):
                is_scaled = False
            elif labelled_image.fits_aspect_ratio(width, height):
                is_scaled = True
            else:
                stated_width, stated_height = labelled_image.size
                self.size_mismatches.append(
                    f"{labelled_image.image} is {width} × {height}, "
                    f"but labelled at {stated_width} × {stated_height}"
                )
                return labelled_image
            self.defaults.record("scale_labels", str(is_scaled).lower())
        return labelled_image.as_fractions() if is_scaled else labelled_image

    def choose_orientations(self) -> Orientations:
        """Return whether to read each image `upright`, with its EXIF rotation applied, or as `stored`.

        If the user gave no `orientation`, the choice for each rotated photo is recorded, to be printed.
        """
        orientations = self.orientation_chooser.choose_all()
        if self.orientation_chooser.declared is None:
            for index, header in enumerate(self.headers):
                if header.is_turned:
                    self.defaults.record("orientation", orientations[index])
        return orientations

    def sizes(self, orientations: Orientations) -> list[tuple[int, int]]:
        """Return the width and height that each readable image has when it is read in its orientation."""
        return [header.size(orientations[index]) for index, header in enumerate(self.headers)]

    def report(self, missing_images: list[str], max_skipped: int) -> list[str]:
        """Return the errors that stop the run: unreadable images, and labels that may not fit their image.

        Up to `max_skipped` unreadable images cause only a warning. `missing_images` has a message for each
        image that was already found to be missing, and those images count as unreadable too.
        """
        problems = self.orientation_chooser.problems()
        if self.size_mismatches:
            problems.append(
                f"images whose size is not their labels': {len(self.size_mismatches)}; "
                f"{self.size_mismatches[0]}. Set `scale_labels` to `true` if they were stretched after "
                "labelling, or to `false` if only the stated size is wrong. If they lie on their side, "
                "change `orientation`"
            )
        image_errors = [*missing_images, *self.read_errors.values()]
        if image_errors and not self.headers:
            return ["no image can be read: `image_dir` must be where their names start", *image_errors]
        return problems + skip_or_refuse(image_errors, max_skipped)
