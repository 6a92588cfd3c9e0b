"""The dataset of images on disk with polygon labels."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field, NonNegativeInt

from concern.config.markers import Objection
from concern.errors import InputError, raise_together
from concern.roles import Process, Sample
from data.dataset import ProcessedDataset
from data.detection.augment import AugmentDetectionData
from data.detection.collation import collate
from data.detection.crop import RandomCropData, RandomWindow
from data.detection.formats.context import Level, ReadContext
from data.detection.formats.names import AnnotationsFormat, LabelFormat
from data.detection.formats.regions import IGNORED_TEXT, LabelledRegion
from data.detection.formats.rows import as_ignored
from data.detection.formats.sources import LabelReader
from data.detection.image_cache import ImageCache
from data.detection.image_check import ImageCheck
from data.detection.labels import Labels
from data.detection.sheet import contact_sheet
from data.detection.survey import LabelSurvey
from data.files.encodings import Encoding, python_encoding
from data.files.images import Orientation, read_image
from data.fingerprints.keys import as_keys, key_of_bytes

log = logging.getLogger("labrig")

# These data processes return a new image, and never modify their input image in place.
RESAMPLING_PROCESSES = (AugmentDetectionData, RandomCropData, RandomWindow)


class ImageDataset(ProcessedDataset):
    """Images with polygon labels, in any of the usual formats. A region with the text `###` is ignored.

    Give `image_dir` if each image has a label file, `annotations` for one file of all labels, or `data_dir`
    and `data_list` for the folder layout of DB, the DBNet authors' project. A key that is left out is
    inferred from the files, and the choice is printed when the dataset is read.

    Args:
        data_dir: Folders that hold `train_images/` and `train_gts/`, or the same for `test`.
        data_list: For each of those folders, a file that names one image on each line.
        processes: The data processes that each sample passes through, in order.
        image_dir: A folder whose images are all used, or the folder that the image paths in `annotations` are
            relative to.
        label_dir: The folder of the label files. By default it is `image_dir`, or YOLO's `labels`.
        annotations: A COCO, MMOCR, JSON Lines, PaddleOCR, docTR, Label Studio or CVAT file.
        format: The format of the labels. By default it is inferred from each file's name and content.
        split: Which folders of `data_dir` to read. By default it is `train` if the list's file name contains
            "train", and otherwise `test`.
        points: The number of points in every row, or `any`. By default it is inferred from all the rows.
        level: Which elements of PAGE and ALTO files are the regions.
        text_field: The field, attribute or text area of a label that holds its text.
        ignore_text: Another text that marks a region as ignored. By default it is `1` in DB's layout if every
            text is 0 or 1. Give `###` to turn that off, and to keep rows whose text only resembles ###, such
            as `####`.
        encoding: The encoding of the label and list files.
        orientation: `upright` applies EXIF rotations, and `stored` does not. By default it is inferred from
            the labels and their format.
        scale_labels: Whether to scale labels that state another size than their image has. By default they
            are scaled if both sizes have the same proportions.
        skip_unreadable: Leave out up to this many missing or damaged images.
        cache: Keep decoded images in memory, which forked workers share.
    """

    collate = staticmethod(collate)
    contact_sheet = staticmethod(contact_sheet)
    survey = LabelSurvey

    def __init__(
        self,
        data_dir: Path | Sequence[Path] = (),
        data_list: Path | Sequence[Path] = (),
        processes: Sequence[Process] = (),
        *,
        image_dir: Path | None = None,
        label_dir: Path | None = None,
        annotations: Path | None = None,
        format: LabelFormat | None = None,
        split: str | None = None,
        points: Annotated[int, Field(ge=3)] | Literal["any"] | None = None,
        level: Level = "line",
        text_field: str | None = None,
        ignore_text: str | None = None,
        encoding: Encoding = "utf-8",
        orientation: Orientation | None = None,
        scale_labels: bool | None = None,
        skip_unreadable: NonNegativeInt = 0,
        cache: bool = False,
    ) -> None:
        """Read all the labels and each image's header, and report all problems in one InputError."""
        super().__init__(processes)
        context = ReadContext(format, level, text_field, ignore_text)
        sources = LabelReader(python_encoding(encoding), points, context)
        db_lists = as_paths(data_list)
        parts = [
            sources.read_db_list(folder, list_file, split)
            for folder, list_file in zip(as_paths(data_dir), db_lists, strict=True)
        ]
        if annotations:
            parts.append(sources.read_annotations_file(annotations, image_dir or annotations.parent))
        elif image_dir:
            parts.append(sources.read_folder(image_dir, label_dir))

        image_check = ImageCheck(orientation, scale_labels, context.defaults)
        self.labels = Labels(image_check.keep_readable(chain(*parts)))
        if self.labels.untangle_boxes():
            log.info("the boxes list their corners row by row, so the last two of each are swapped")
        if count := self.labels.mend_crossed_boxes():
            log.info(f"the corners of {count} of the boxes are out of order, so they are reordered")
        if count := self.labels.uncross_polygons():
            log.info(f"{count} of the polygons cross themselves, so their points are reordered")
        self.left_out_rows = image_check.read_errors
        self.orientations = image_check.choose_orientations()
        self.ignore_text = ignore_text
        # DB's conversions of TD500 and TR400 end each row with an ignore flag instead of its text.
        if ignore_text is None and db_lists and self.labels.has_only_texts("0", "1"):
            self.ignore_text = "1"
            context.defaults.record("ignore_text", '"1"')

        context.defaults.announce(annotations or label_dir or image_dir or " and ".join(map(str, db_lists)))
        context.log_messages()
        context.problems += image_check.report(sources.missing_images, skip_unreadable)
        context.check_text_field()
        raise_together("the dataset has problems:", context.problems)
        require_usable_labels(self.labels)
        self.image_cache = ImageCache(image_check.sizes(self.orientations)) if cache else None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error if the keys that locate the images and labels are missing or conflict."""
        folders = as_paths(arguments.get("data_dir", ()))
        lists = as_paths(arguments.get("data_list", ()))
        image_dir, annotations = arguments.get("image_dir"), arguments.get("annotations")
        if len(folders) != len(lists):
            problem = f"`data_dir` has {len(folders)} entries and `data_list` has {len(lists)}"
            yield Objection("data_list" if lists else "data_dir", problem, "give one list for each folder")
        elif not (folders or image_dir or annotations):
            fix = "give `image_dir`, `annotations`, or `data_dir` and `data_list`"
            yield Objection(None, "no images are named", fix)
        elif arguments.get("label_dir") and (annotations or not image_dir):
            yield Objection(
                "label_dir", "`label_dir` goes with `image_dir` alone", "remove it, or set it to null"
            )
        elif label_format := arguments.get("format"):
            yield from format_objections(label_format, bool(annotations), bool(folders))

    def __len__(self) -> int:
        return len(self.labels)

    def data_fingerprint(self) -> dict[str, Any]:
        """Return the values to hash to detect a change of the data: images, labels and `ignore_text`."""
        indices = range(len(self))
        return {
            "images": [self.labels.images[index] for index in indices],
            "labels": as_keys(key_of_bytes(self.labels.as_bytes(index)) for index in indices),
            "ignore_text": self.ignore_text,
        }

    def regions(self, index: int) -> list[LabelledRegion]:
        """Return an image's labelled regions, with those whose text is `ignore_text` marked as ignored."""
        return [
            as_ignored(region) if region.text == self.ignore_text else region
            for region in self.labels.regions(index)
        ]

    def load(self, index: int) -> Sample:
        """Return a raw sample, before any data process: its BGR `image`, `filename` and labels.

        The labels are under `lines`, as a dict with `poly` and `text` for each region.
        """
        lines = [{"poly": region.polygon, "text": region.text} for region in self.regions(index)]
        filename = self.labels.images[index]
        return {"image": self.image(index), "filename": filename, "data_id": filename, "lines": lines}

    def image(self, index: int) -> np.ndarray:
        """Return an image as 8-bit BGR in the orientation of its labels, from the cache if possible."""
        if self.image_cache and (cached_image := self.image_cache.get(index)) is not None:
            return cached_image if self.never_writes_to_images() else cached_image.copy()
        image = read_image(Path(self.labels.images[index]), self.orientations[index])
        if self.image_cache:
            self.image_cache.put(index, image)
        return image

    def never_writes_to_images(self) -> bool:
        """Return whether a loaded image is sure to stay unchanged, so that a cached one needs no copy.

        That is so if the dataset is not a user's subclass, and its first data process is a built-in one that
        returns a new image.
        """
        if type(self) is not ImageDataset or not self.processes:
            return False
        return type(self.processes[0]) in RESAMPLING_PROCESSES


def as_paths(paths: Path | Sequence[Path]) -> list[Path]:
    """Return one path or a sequence of them as a list of Paths."""
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def format_objections(label_format: str, has_annotations: bool, has_data_dir: bool) -> Iterator[Objection]:
    """Yield a config error if ImageDataset's `format` conflicts with `annotations` or `data_dir`.

    `has_annotations` and `has_data_dir` say whether the user set those two keys.
    """
    single_file_formats = get_args(AnnotationsFormat)
    is_single_file = label_format in single_file_formats
    if has_data_dir and (is_single_file or label_format == "ppocrlabel"):
        problem = f"`data_dir` needs a label file for each image, which `{label_format}` does not have"
        yield Objection("format", problem, "remove `data_dir` and `data_list`, or change `format`")
    elif is_single_file and not has_annotations:
        problem = f"`{label_format}` keeps all the labels in one file"
        yield Objection("format", problem, "name that file as `annotations`")
    elif has_annotations and not is_single_file:
        problem = f"`{label_format}` is no format for the one file that `annotations` names"
        fix = f"give only `image_dir` and any `label_dir`, or choose from {', '.join(single_file_formats)}"
        yield Objection("format", problem, fix)


def require_usable_labels(labels: Labels) -> None:
    """Raise an InputError if every region is ignored, or if the coordinates seem to be fractions."""
    if labels.has_only_texts(IGNORED_TEXT):
        raise InputError(f"every label's text is {IGNORED_TEXT}, which means ignore; give the real text")
    if labels.coordinates and 0 < np.abs(labels.coordinates).max() <= 1:
        raise InputError("every coordinate is from 0 to 1; give them in pixels")
