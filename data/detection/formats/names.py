"""The names of the label formats, for the `format` key of ImageDataset, and their file name patterns."""

from pathlib import Path
from typing import Literal

# These formats have a label file for each image.
PerImageFormat = Literal["rows", "total_text", "td500", "labelme", "yolo", "voc", "page", "alto"]
# These formats have one file for all images, which the key `annotations` names.
AnnotationsFormat = Literal["coco", "mmocr", "jsonl", "paddleocr", "doctr", "label_studio", "cvat"]
# PPOCRLabel is of neither kind: it saves its files in the folder of the images.
LabelFormat = Literal[PerImageFormat, "ppocrlabel", AnnotationsFormat]

ROW_FILES = ("{name}.txt", "gt_{stem}.txt", "poly_gt_{stem}.txt", "{stem}.txt", "{stem}.csv")
TD500_FILES = ("{stem}.gt",)
LABELME_FILES = ("{stem}.json",)
XML_FILES = ("{name}.xml", "{stem}.xml")


def label_file_patterns(label_format: LabelFormat | None) -> list[tuple[str, ...]]:
    """Return the names that an image's label file may have in a format, or in any format for None.

    In each pattern, `{name}` is the image's file name, and `{stem}` is that name without its suffix. The
    patterns come in groups, in order of preference. Within a group, exact matches are preferred to
    case-insensitive ones.
    """
    if label_format is None:
        return [ROW_FILES + TD500_FILES + LABELME_FILES, XML_FILES]
    if label_format in ("voc", "page", "alto"):
        return [XML_FILES]
    if label_format == "labelme":
        return [LABELME_FILES]
    if label_format == "td500":
        return [TD500_FILES, ROW_FILES]
    return [ROW_FILES, TD500_FILES]


def label_file_suffixes(label_format: LabelFormat | None) -> set[str]:
    """Return the suffixes that an image's label file may have in a format, or in any format for None."""
    return {Path(pattern).suffix for group in label_file_patterns(label_format) for pattern in group}
