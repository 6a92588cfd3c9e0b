"""The three ways in which a dataset names its images: a folder, DB's list, or one file of all labels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from concern.errors import InputError
from data.detection.formats.annotations import is_paddle, read_annotations
from data.detection.formats.context import ReadContext
from data.detection.formats.cvat import read_cvat
from data.detection.formats.label_studio import read_label_studio
from data.detection.formats.locating import ImageLocator
from data.detection.formats.names import label_file_patterns, label_file_suffixes
from data.detection.formats.pairing import default_label_dir, label_names_for, pair_with_label_files
from data.detection.formats.per_image import PerImageReader
from data.detection.formats.ppocrlabel import find_ppocrlabel_file, read_unlisted_images
from data.detection.formats.regions import (
    MAX_ANNOTATIONS_BYTES,
    LabelledImage,
    LabelledRegion,
    collect_problems,
    numbered_lines,
    read_text,
)
from data.detection.formats.repeats import join_repeated_images
from data.detection.formats.rows import Points
from data.detection.formats.unpaired import find_lost_images
from data.detection.formats.xml_tree import place_of, read_xml
from data.files.images import images_in


@dataclass
class LabelReader:
    """Reads a dataset's labels from a folder of images, a list of images, or one annotations file.

    Each method returns the images that it can read, and adds a message to `context.problems` for the rest.
    Missing images go to `missing_images` instead, since the dataset may be allowed to skip them.
    """

    encoding: str
    points: Points
    context: ReadContext = field(default_factory=ReadContext)
    missing_images: list[str] = field(default_factory=list)

    def read_folder(self, image_dir: Path, label_dir: Path | None = None) -> Iterator[LabelledImage]:
        """Return all the images in a folder, each with the labels from its file in `label_dir`.

        If no `format` is set, a folder with a Label.txt and no per-image label files is read as the output of
        the tool PPOCRLabel.
        """
        label_format = self.context.format
        images = images_in(image_dir)
        if label_dir is None:
            label_dir = default_label_dir(image_dir, label_file_suffixes(label_format))
            if label_dir != image_dir:
                self.context.defaults.record("label_dir", label_dir)
        if label_format == "ppocrlabel":
            return self.read_ppocrlabel(images, image_dir, label_dir)
        pairs, unlabelled_images = pair_with_label_files(
            images, label_dir, label_format, self.context.problems
        )
        if label_format is None and not pairs and find_ppocrlabel_file(label_dir):
            return self.read_ppocrlabel(images, image_dir, label_dir)
        reader = PerImageReader(pairs, self.encoding, self.points, self.context)
        self.missing_images += find_lost_images(reader, image_dir, label_dir)
        if unlabelled_images and reader.has_yolo_files():
            for image in unlabelled_images:
                subject = "images without a label file, which in YOLO's format have no text"
                self.context.count_warning(subject, image)
            textless_images = (LabelledImage(image, label_dir, []) for image in unlabelled_images)
            return chain(reader.read_all(), textless_images)
        self.report_unlabelled(unlabelled_images, label_dir)
        return reader.read_all()

    def read_ppocrlabel(
        self, images: list[Path], image_dir: Path, label_dir: Path
    ) -> Iterator[LabelledImage]:
        """Yield the images in PPOCRLabel's Label.txt, then those that were checked and have no text."""
        label_file = find_ppocrlabel_file(label_dir)
        if label_file is None:
            raise InputError(f"{label_dir.absolute()} has no Label.txt; export the labels in PPOCRLabel")
        self.context.record_format("ppocrlabel")
        text = read_text(label_file, self.encoding, MAX_ANNOTATIONS_BYTES)
        locator = ImageLocator(image_dir, label_file)
        entries = read_annotations(text, label_file, self.context.problems, "paddleocr", self.context.text_in)
        labelled_images = [
            LabelledImage(locator.find_paddle(name), label_file, regions, size, "paddleocr")
            for name, regions, size in entries
        ]
        labelled_images = join_repeated_images(labelled_images, self.context.problems)
        listed_images = {labelled_image.image for labelled_image in labelled_images}
        unlisted_images = [image for image in images if image not in listed_images]
        labelled_images += read_unlisted_images(unlisted_images, label_file, self.encoding, self.context)
        if not labelled_images:
            self.context.problems.append(
                f"{label_file} names no images; check some in PPOCRLabel, and export the labels"
            )
        yield from labelled_images

    def read_db_list(self, data_dir: Path, list_file: Path, split: str | None) -> Iterator[LabelledImage]:
        """Return the images that `list_file` names, with their labels, in the folder layout of DB.

        In DB (the DBNet authors' project), the images are in `<split>_images/` under `data_dir`, and their
        label files in `<split>_gts/`. By default the split is `train` if the list's file name contains that
        word, and otherwise `test`.
        """
        if not split:
            split = "train" if "train" in list_file.name.lower() else "test"
            self.context.defaults.record("split", split)
        lines = numbered_lines(read_text(list_file, self.encoding, MAX_ANNOTATIONS_BYTES))
        if not lines:
            raise InputError(f"{list_file.absolute()} names no images")
        images = [data_dir / f"{split}_images" / name.replace("\\", "/") for _, name in lines]
        label_dir = data_dir / f"{split}_gts"
        pairs, unlabelled_images = pair_with_label_files(
            images, label_dir, self.context.format, self.context.problems
        )
        self.report_unlabelled(unlabelled_images, label_dir)
        return PerImageReader(pairs, self.encoding, self.points, self.context).read_all()

    def report_unlabelled(self, images: list[Path], label_dir: Path) -> None:
        """Record an error for each of `images`, for which no label file was found.

        An image that does not exist goes to `missing_images` instead, since it may be skipped.
        """
        patterns = tuple(chain(*label_file_patterns(self.context.format)))
        for image in images:
            if image.is_file():
                names_tried = ", ".join(label_names_for(image, patterns))
                self.context.problems.append(
                    f"{image.name} has no label file in {label_dir}: tried {names_tried}. "
                    "Add an empty one if it has no text, or give one file of all labels as `annotations`"
                )
            else:
                self.missing_images.append(f"there is no image {image.absolute()}")

    def read_annotations_file(self, label_file: Path, image_dir: Path) -> Iterator[LabelledImage]:
        """Yield each image in a whole dataset's label file. Image paths are relative to `image_dir`.

        By default, a file named `.xml` is read as CVAT's, and any other as JSON or PaddleOCR's lines.
        """
        label_format = self.context.format
        is_cvat = label_format == "cvat" or (label_format is None and label_file.suffix.lower() == ".xml")
        read_file = self.read_cvat_file if is_cvat else self.read_json_file
        entries = read_file(label_file, ImageLocator(image_dir, label_file))
        yield from join_repeated_images(entries, self.context.problems)

    def read_cvat_file(self, label_file: Path, locator: ImageLocator) -> Iterator[LabelledImage]:
        """Yield the images in CVAT's XML file, or raise an InputError if it is XML of another kind."""
        root = read_xml(label_file, self.encoding)
        if root.tag != "annotations":
            fix = "files for one image each are found through `image_dir` and `label_dir`"
            raise InputError(f"{place_of(root)}: expected CVAT's <annotations>, not <{root.tag}>; {fix}")
        self.context.record_format("cvat")
        for (name, regions, size), subset in read_cvat(root, self.context):
            yield LabelledImage(locator.find_exported(name, subset), label_file, regions, size, "cvat")

    def read_json_file(self, label_file: Path, locator: ImageLocator) -> Iterator[LabelledImage]:
        """Yield the images in a file of JSON, JSON Lines or PaddleOCR's lines.

        By default, a JSON list is read as Label Studio's export.
        """
        text = read_text(label_file, self.encoding, MAX_ANNOTATIONS_BYTES)
        label_format = self.context.format
        if label_format is None and re.match(r"\s*\[", text) and not is_paddle(text):
            label_format = "label_studio"
        if label_format == "label_studio":
            yield from self.read_label_studio_export(text, label_file, locator)
            return
        annotations = read_annotations(
            text, label_file, self.context.problems, label_format, self.context.text_in
        )
        if annotations.format:
            self.context.record_format(annotations.format)
        find_image = locator.find_paddle if annotations.format == "paddleocr" else locator.find_exported
        for name, regions, size in annotations:
            # docTR takes both pixels and fractions of the image.
            is_relative = annotations.format == "doctr" and has_fractions(regions)
            yield LabelledImage(find_image(name), label_file, regions, size, annotations.format, is_relative)

    def read_label_studio_export(
        self, text: str, label_file: Path, locator: ImageLocator
    ) -> Iterator[LabelledImage]:
        """Yield the images in a Label Studio export, with their labels.

        If two different images on the server resolve to the same local file, that is reported as a problem.
        """
        self.context.record_format("label_studio")
        server_names: dict[Path, str] = {}
        for name, regions, size in read_label_studio(text, label_file, self.context):
            with collect_problems(self.context.problems, label_file):
                image = locator.find_label_studio(name)
                if server_names.setdefault(image, name) != name:
                    fix = "give `image_dir` the images under the names and folders that they have here"
                    raise ValueError(f"{server_names[image]} and {name} would both be {image}; {fix}")
                yield LabelledImage(image, label_file, regions, size, "label_studio", is_relative=True)


def has_fractions(regions: list[LabelledRegion]) -> bool:
    """Return whether there are regions, and all coordinates are fractions. One may overshoot the edge."""
    return bool(regions) and all(region.polygon.max() < 2 for region in regions)
