"""Images on disk with polygon labels."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt

from concern.config.slots import Objection
from concern.errors import InputError, raise_together
from concern.roles import Process, Sample
from data.dataset import ProcessedDataset
from data.detection.augment import AugmentDetectionData
from data.detection.collation import collate
from data.detection.crop import RandomCropData, RandomWindow
from data.detection.formats.reading import Level, Reading
from data.detection.formats.regions import IGNORED_TEXT, LabelledImage, Region
from data.detection.formats.sources import Sources
from data.detection.image_cache import ImageCache
from data.detection.labels import Labels
from data.detection.orientation import Orientations
from data.detection.sheet import contact_sheet
from data.detection.survey import LabelSurvey
from data.files.encodings import python_encoding
from data.files.images import Header, Orientation, read_header, read_image, skip_or_refuse

log = logging.getLogger("labrig")

WARPING = (AugmentDetectionData, RandomCropData, RandomWindow)


class ImageDataset(ProcessedDataset):
    """Images with polygon labels, in any of the usual formats; the text `###` means ignore.

    Give `image_dir` for a label file to each image, `annotations` for one file of all labels, or `data_dir`
    and `data_list` for DB's layout.

    Args:
        data_dir: Folders that hold `train_images/` and `train_gts/`, or the same for `test`.
        data_list: For each of those folders, a file that names one image a line.
        processes: What each sample passes through, in order.
        image_dir: A folder whose images are all used, or that the names in `annotations` start from.
        label_dir: The folder of their label files; by default `image_dir`, or YOLO's `labels`.
        annotations: A COCO, MMOCR, JSON Lines, PaddleOCR, docTR, Label Studio or CVAT file.
        split: Which folders of `data_dir` to read; by default the ones that the list's name says.
        points: The number of points in every row, or `any`; by default judged from the files.
        level: What is a region in PAGE and ALTO files.
        text_field: The attribute or text area that holds the text, in Label Studio, CVAT and Pascal VOC.
        ignore_text: Another text that means ignore; by default `1` in DB's layout if all are 0 or 1.
        encoding: The encoding of the label and list files.
        orientation: `upright` applies EXIF rotations; by default judged from the labels and their format.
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
        split: str | None = None,
        points: Annotated[int, Field(ge=3)] | Literal["any"] | None = None,
        level: Level = "line",
        text_field: str | None = None,
        ignore_text: str | None = None,
        encoding: Annotated[str, AfterValidator(python_encoding)] = "utf-8",
        orientation: Orientation | None = None,
        skip_unreadable: NonNegativeInt = 0,
        cache: bool = False,
    ) -> None:
        super().__init__(processes)
        sources = Sources(python_encoding(encoding), points, Reading(level, text_field))
        found = [
            sources.listing(*pair, split) for pair in zip(as_list(data_dir), as_list(data_list), strict=True)
        ]
        if annotations:
            found.append(sources.annotations(annotations, image_dir or annotations.parent))
        elif image_dir:
            found.append(sources.folder(image_dir, label_dir))
        self.orientations = Orientations(orientation)
        headers: list[Header] = []
        self.labels = Labels(readable(chain(*found), sources, skip_unreadable, self.orientations, headers))
        sources.reading.finish()
        raise_together("the dataset has problems:", sources.problems)
        # DB's conversions of TD500 and TR400 end each row in a flag.
        is_flagged = bool(data_dir) and self.labels.all_among("0", "1")
        self.ignore_text = "1" if ignore_text is None and is_flagged else ignore_text
        if self.labels.all_among(IGNORED_TEXT):
            raise InputError(f"every label's text is {IGNORED_TEXT}, which means ignore; give the real text")
        if self.labels.coordinates and 0 < np.abs(self.labels.coordinates).max() <= 1:
            raise InputError("every coordinate is from 0 to 1; give them in pixels")
        self.orientations.settle()
        sizes = [header.size(self.orientations[index]) for index, header in enumerate(headers)]
        self.decoded = ImageCache(sizes) if cache else None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        folders, lists = (as_list(arguments.get(key, ())) for key in ("data_dir", "data_list"))
        images, annotations = arguments.get("image_dir"), arguments.get("annotations")
        if len(folders) != len(lists):
            problem = f"`data_dir` has {len(folders)} entries and `data_list` has {len(lists)}"
            yield Objection("data_list" if lists else "data_dir", problem, "give one list for each folder")
        elif not (folders or images or annotations):
            fix = "give `image_dir`, `annotations`, or `data_dir` and `data_list`"
            yield Objection(None, "no images are named", fix)
        elif arguments.get("label_dir") and (annotations or not images):
            yield Objection(
                "label_dir", "`label_dir` goes with `image_dir` alone", "remove it, or set it to null"
            )

    def __len__(self) -> int:
        return len(self.labels)

    def regions(self, index: int) -> list[Region]:
        regions = self.labels.regions(index)
        return [
            Region(one.polygon, IGNORED_TEXT, one.line) if one.text == self.ignore_text else one
            for one in regions
        ]

    def load(self, index: int) -> Sample:
        lines = [{"poly": region.polygon, "text": region.text} for region in self.regions(index)]
        filename = self.labels.images[index]
        return {"image": self.image(index), "filename": filename, "data_id": filename, "lines": lines}

    def image(self, index: int) -> np.ndarray:
        if self.decoded and (cached := self.decoded.get(index)) is not None:
            return cached if self.only_warps_image() else cached.copy()  # other code may draw on it
        image = read_image(Path(self.labels.images[index]), self.orientations[index])
        if self.decoded:
            self.decoded.put(index, image)
        return image

    def only_warps_image(self) -> bool:
        """Whether none but built-in code sees the loaded pixels, and makes new ones from them."""
        return type(self) is ImageDataset and bool(self.processes) and type(self.processes[0]) in WARPING


def as_list(paths: Path | Sequence[Path]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def readable(
    items: Iterable[LabelledImage],
    sources: Sources,
    allowed: int,
    orientations: Orientations,
    headers: list[Header],
) -> Iterator[LabelledImage]:
    """Also adds each image that it yields to `orientations` and `headers`."""
    unreadable, resized = sources.missing, []
    for item in items:
        try:
            header = read_header(item.image)
        except InputError as error:
            unreadable.append(str(error))
            continue
        width, height = header.size(orientations.add(item, header))
        if item.size and not item.fits(width, height):
            resized.append(
                f"{item.image} is {width} × {height}, but labelled at {item.size[0]} × {item.size[1]}"
            )
        headers.append(header)
        yield item.in_pixels(width, height)
    if resized:
        log.warning(f"images whose size is not their labels': {len(resized)}; {resized[0]}")
    if unreadable and not headers:
        sources.reading.problems += [
            "no image can be read: `image_dir` must be where their names start",
            *unreadable,
        ]
    else:
        sources.reading.problems += skip_or_refuse(unreadable, allowed)
