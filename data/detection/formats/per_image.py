"""Reading a label file for each image, in the format that the user declared or that the file suggests."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from concern.errors import InputError
from data.detection.formats.context import ReadContext
from data.detection.formats.labelme import choose_text_key, read_labelme
from data.detection.formats.layout import read_alto, read_page_xml
from data.detection.formats.names import LabelFormat
from data.detection.formats.pairing import FilePair
from data.detection.formats.regions import (
    IGNORED_TEXT,
    MAX_LABEL_FILE_BYTES,
    LabelledImage,
    LabelledRegion,
    collect_problems,
    read_text,
)
from data.detection.formats.rows import (
    Points,
    as_ignored,
    has_other_ignore_mark,
    has_stray_fifth_point,
    holds_polygons,
    is_total_text,
    is_yolo,
    read_coordinate_rows,
    read_td500,
    read_total_text,
)
from data.detection.formats.voc import read_voc
from data.detection.formats.xml_tree import collect_problems_at, read_xml
from data.detection.formats.yolo import read_yolo

log = logging.getLogger("labrig")

XML_FORMATS_BY_ROOT: dict[str, LabelFormat] = {"annotation": "voc", "PcGts": "page", "alto": "alto"}
XML_READERS = {"voc": read_voc, "page": read_page_xml, "alto": read_alto}
MAX_LABELME_BYTES = 2**28  # LabelMe's file may have this many bytes, since it may embed its image.


class PerImageReader:
    """Reads the labels of a dataset that has one label file per image.

    Args:
        pairs: Each image with its label file.
        encoding: The Python codec of the label files.
        points: The user's `points` key: the number of points in each row, "any", or None to infer it.
        context: The other settings, and where problems and warnings are collected.
    """

    def __init__(self, pairs: list[FilePair], encoding: str, points: Points, context: ReadContext) -> None:
        """Store `pairs`, each an image and its label file. `points` is the number of points per row."""
        self.pairs = pairs
        self.encoding = encoding
        self.points = points
        self.context = context

    def read_all(self) -> Iterator[LabelledImage]:
        """Yield each image with its labels.

        If a label file cannot be read, the error goes to `context.problems`, and the image has no regions.
        """
        has_polygons = self.rows_have_polygons()
        for image, label_file in self.pairs:
            labelled_image = LabelledImage(image, label_file, [])
            with collect_problems(self.context.problems, label_file):
                labelled_image = self.read_label_file(image, label_file, has_polygons)
            yield labelled_image

    def has_yolo_files(self) -> bool:
        """Return whether any of the label files is read as YOLO's."""
        if self.context.format:
            return self.context.format == "yolo" and bool(self.pairs)
        return any(map(is_yolo, self.texts_of_row_files()))

    def rows_have_polygons(self) -> bool:
        """Return whether the dataset's coordinate rows are polygons of more than four points.

        Finding out means reading every label file, so return False at once if `points` or `format` makes the
        answer irrelevant. Warn if the rows seem to be polygons although the user set `points: 4`.
        """
        if self.points not in (None, 4) or self.context.format not in (None, "rows"):
            return False
        texts = self.texts_of_row_files()
        has_polygons = holds_polygons(text for text in texts if self.context.format or not is_yolo(text))
        if has_polygons and self.points == 4:
            log.warning(
                f"many rows like those of {self.pairs[0].label_file} seem to be polygons, "
                "which `points: 4` cuts short"
            )
        return has_polygons

    def texts_of_row_files(self) -> Iterator[str]:
        """Yield the text of each label file that may hold coordinate rows or YOLO's rows."""
        for _, label_file in self.pairs:
            if self.context.format or label_file.suffix.lower() in (".txt", ".csv"):
                with suppress(InputError):  # `read_all` opens the file again, and reports the error then.
                    yield read_text(label_file, self.encoding)

    @cached_property
    def labelme_text_key(self) -> str:
        """The field of a LabelMe shape that holds its text. All the files decide, unless the user has."""
        if self.context.text_field:
            return self.context.text_field
        key = choose_text_key(self.texts_of_labelme_files())
        self.context.defaults.record("text_field", key)
        return key

    def texts_of_labelme_files(self) -> Iterator[str]:
        """Yield the text of each label file that is LabelMe's."""
        for _, label_file in self.pairs:
            if label_file.suffix.lower() == ".json":
                with suppress(InputError):  # `read_all` opens the file again, and reports the error then.
                    yield read_text(label_file, self.encoding, MAX_LABELME_BYTES)

    def read_label_file(self, image: Path, label_file: Path, has_polygons: bool) -> LabelledImage:
        """Return `image` with the labels from its label file, in the declared or the detected format.

        `has_polygons` says whether the dataset's coordinate rows, as a whole, have more than four points.
        """
        suffix = label_file.suffix.lower()
        if suffix == ".xml":
            return self.read_xml_file(image, label_file)
        text = read_text(
            label_file, self.encoding, MAX_LABELME_BYTES if suffix == ".json" else MAX_LABEL_FILE_BYTES
        )
        label_format = self.context.format or detect_text_format(suffix, text)
        if text.strip():  # An empty file means the same in every format.
            self.context.record_format(label_format)
        problems = self.context.problems
        size = None
        if label_format == "labelme":
            regions, size = read_labelme(
                text, label_file, problems, self.labelme_text_key, self.context.text_in
            )
        elif label_format == "td500":
            regions = read_td500(text, label_file, problems)
        elif label_format == "yolo":
            regions = read_yolo(text, label_file, problems)
        elif label_format == "total_text":
            regions = read_total_text(text, label_file, problems)
        else:
            regions = self.read_row_file(text, label_file, has_polygons)
        return LabelledImage(image, label_file, regions, size, label_format, label_format == "yolo")

    def read_row_file(self, text: str, label_file: Path, has_polygons: bool) -> list[LabelledRegion]:
        """Return the regions in a file of `x1,y1,…,xn,yn,text` rows, and record what had to be inferred.

        `has_polygons` says whether the dataset's rows, as a whole, have more than four points. A variant of
        ### such as `Latin,###` marks a region as ignored, unless `ignore_text` is exactly ###.
        """
        context = self.context
        regions = read_coordinate_rows(text, label_file, self.points, has_polygons, context.problems)
        if self.points is None and regions:
            context.defaults.record("points", "any" if has_polygons else 4)
        for index, region in enumerate(regions):
            if self.points is None and has_stray_fifth_point(region):
                context.problems.append(
                    f"{label_file}:{region.line}: the fifth point lies far from the others, as a text such "
                    "as 12,50 would; put such a text in quotes, or set `points` to `any`"
                )
            if context.ignore_text != IGNORED_TEXT and has_other_ignore_mark(region):
                subject = 'texts like ###, which are ignored too unless you set `ignore_text: "###"`'
                context.count_message(logging.INFO, subject, f"{region.text!r} in {label_file}:{region.line}")
                regions[index] = as_ignored(region)
        return regions

    def read_xml_file(self, image: Path, label_file: Path) -> LabelledImage:
        """Return `image` with the labels in a Pascal VOC, PAGE or ALTO file. Its root tag says which."""
        root = read_xml(label_file, self.encoding)
        with collect_problems_at(root, self.context.problems):
            label_format = XML_FORMATS_BY_ROOT.get(root.tag)
            if label_format is None:
                raise ValueError("expected Pascal VOC, PAGE or ALTO; give CVAT's file as `annotations`")
            if self.context.format not in (None, label_format):
                raise ValueError(f"this file has the `format` {label_format}, not {self.context.format}")
            self.context.record_format(label_format)
            return XML_READERS[label_format](root, image, label_file, self.context)
        return LabelledImage(image, label_file, [])


def detect_text_format(suffix: str, text: str) -> LabelFormat:
    """Infer the format of a per-image label file, other than XML, from its suffix and its text."""
    if suffix == ".json":
        return "labelme"
    if suffix == ".gt":
        return "td500"
    if is_yolo(text):
        return "yolo"
    if is_total_text(text):
        return "total_text"
    return "rows"
