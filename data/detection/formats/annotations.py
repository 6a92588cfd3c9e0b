"""The labels of a whole dataset in JSON: COCO, MMOCR, docTR, JSON Lines and PaddleOCR."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data.detection.formats.fields import TEXT_KEYS, TextReader, as_text, is_flag_set, size_in, usual_text
from data.detection.formats.names import LabelFormat
from data.detection.formats.parts import join_outlines
from data.detection.formats.regions import (
    IGNORED_TEXT,
    ImageEntry,
    LabelledRegion,
    StatedSize,
    collect_problems,
    numbered_lines,
    polygon_of,
    rectangle,
    rotate_about_centre,
)

DOCTR_KEYS = {"polygons", "typed_words"}
PADDLE_IGNORED = ("*", IGNORED_TEXT)
# A PaddleOCR line starts with an image's name, and not with JSON's { or [. A name that itself starts with a
# bracket is recognised by the tab and the `[` that follow it.
PADDLE_START = re.compile(r"[\s,;]*+(?:[^{[]|[^\t\n\"]*\w\t\[)")


@dataclass
class Annotations:
    """The content of a whole dataset's label file. It can be iterated once, for an ImageEntry per image."""

    format: LabelFormat | None  # This is None if the file is in no format that can be read.
    entries: Iterable[ImageEntry]

    def __iter__(self) -> Iterator[ImageEntry]:
        return iter(self.entries)


def is_paddle(text: str) -> bool:
    """Return whether a file's text starts with an image name, as in PaddleOCR's format, rather than JSON."""
    return bool(PADDLE_START.match(text))


def read_annotations(
    text: str,
    source: Path,
    problems: list[str],
    label_format: LabelFormat | None = None,
    text_in: TextReader = usual_text,
) -> Annotations:
    """Parse the text of a COCO, MMOCR, docTR, JSON Lines or PaddleOCR file, which labels a whole dataset.

    Errors are appended to `problems`, with the file's path `source`, instead of being raised. If
    `label_format` is None, the format is inferred from the start of the text and from its JSON keys.
    `text_in` gives a region's text from its fields.
    """
    if label_format is None and is_paddle(text):
        label_format = "paddleocr"
    document = None
    if label_format not in LINE_PARSERS:
        try:
            document, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))
        except (ValueError, RecursionError) as error:
            problems.append(f"{source}: not valid JSON: {error}")
            return Annotations(label_format, ())
        has_several_values = bool(text[end:].strip())
        if has_several_values and label_format:
            problem = f"`format: {label_format}` takes one JSON object, but more follows it"
            problems.append(f"{source}: {problem}; for an object on each line, set `format: jsonl`")
            return Annotations(label_format, ())
        with collect_problems(problems, source):
            label_format = label_format or ("jsonl" if has_several_values else detect_json_format(document))
    if label_format is None:
        return Annotations(None, ())
    if label_format in LINE_PARSERS:
        parse_line = partial(LINE_PARSERS[label_format], text_in=text_in)
        return Annotations(label_format, read_lines(text, parse_line, source, problems))
    return Annotations(label_format, DOCUMENT_READERS[label_format](document, source, problems, text_in))


def detect_json_format(document: Any) -> LabelFormat:
    """Return the label format that the keys of a JSON object suggest, or raise a ValueError if none does."""
    if "data_list" in document:
        return "mmocr"
    if "images" in document:
        return "coco"
    if "file_name" in document:
        return "jsonl"  # This is a file of a single line.
    if any(isinstance(labels, dict) and labels.keys() & DOCTR_KEYS for labels in document.values()):
        return "doctr"
    raise ValueError(
        "expected COCO's `images`, MMOCR's `data_list`, docTR's `polygons`, Label Studio's list of "
        "tasks, JSON Lines or PaddleOCR's lines"
    )


def read_lines(
    text: str, parse_line: Callable[[str, int], ImageEntry], source: Path, problems: list[str]
) -> Iterator[ImageEntry]:
    """Yield `parse_line(line, number)` for each non-empty line, and add any parse error to `problems`."""
    for number, line in numbered_lines(text):
        with collect_problems(problems, f"{source}:{number}", line):
            yield parse_line(line, number)


def parse_json_line(line: str, line_number: int, text_in: TextReader) -> ImageEntry:
    """Parse one line of JSON Lines: an object with an image's `file_name` and its `annotations`."""
    record = json.loads(line)
    regions = []
    for annotation in record["annotations"]:
        # A line may hold COCO's annotations or MMOCR's instances, and only MMOCR's have a `bbox_label`.
        regions += regions_of(annotation, text_in, line_number, box_is_corners="bbox_label" in annotation)
    return ImageEntry(str(record["file_name"]), regions, size_in(record))


def parse_paddle_line(line: str, line_number: int, text_in: TextReader) -> ImageEntry:
    """Parse one line of a PaddleOCR label file: an image's name, a tab, and a JSON list of its labels."""
    name, tab, labels_json = line.partition("\t")
    if not tab:
        raise ValueError("expected an image's name, a tab and a JSON list; remove any heading or comment")
    regions = []
    for label in json.loads(labels_json):
        text = text_in(label, ("transcription", *TEXT_KEYS))
        marks = (text, as_text(label.get("transcription")))
        if any(mark in PADDLE_IGNORED for mark in marks) or is_flag_set(label, "difficult"):
            text = IGNORED_TEXT
        regions.append(LabelledRegion(polygon_of(label["points"]), text, line_number))
    return ImageEntry(name.strip(), regions, None)


def read_mmocr(document: Any, source: Path, problems: list[str], text_in: TextReader) -> Iterator[ImageEntry]:
    """Yield an entry for each image in MMOCR's `data_list`, and report malformed records in `problems`."""
    with collect_problems(problems, source):
        for index, record in enumerate(document["data_list"]):
            with collect_problems(problems, f"{source}: data_list.{index}"):
                regions = []
                for instance in record["instances"]:
                    regions += regions_of(instance, text_in, box_is_corners=True)
                yield ImageEntry(str(record["img_path"]), regions, size_in(record))


def read_doctr(document: Any, source: Path, problems: list[str], text_in: TextReader) -> Iterator[ImageEntry]:
    """Yield an entry for each image in docTR's {name: labels} object, and report errors in `problems`."""
    with collect_problems(problems, source):
        for name, labels in document.items():
            with collect_problems(problems, f"{source}: {name}"):
                # No size is stated, since docTR itself ignores `img_dimensions`.
                yield ImageEntry(name, doctr_regions(labels, text_in), None)


def doctr_regions(labels: dict[str, Any], text_in: TextReader) -> list[LabelledRegion]:
    """Return the regions in docTR's labels for one image.

    docTR's OCR datasets have `typed_words`, with text. Its detection datasets have `polygons` without text,
    either in one list or in a list for each class.
    """
    if "typed_words" in labels:
        return [
            LabelledRegion(doctr_outline(word["geometry"][:4]), text_in(word, ("value",)))
            for word in labels["typed_words"]
        ]
    polygons = labels["polygons"]
    polygon_lists = polygons.values() if isinstance(polygons, dict) else [polygons]
    return [LabelledRegion(doctr_outline(points), "") for outlines in polygon_lists for points in outlines]


def doctr_outline(numbers: Any) -> np.ndarray:
    """Return docTR's coordinates as a polygon. Two points are the opposite corners of a box."""
    points = polygon_of(numbers)
    return rectangle(*points.ravel()) if len(points) == 2 else points


def read_coco(document: Any, source: Path, problems: list[str], text_in: TextReader) -> Iterator[ImageEntry]:
    """Yield an entry for each of COCO's `images` with its `annotations`, and report errors in `problems`."""
    with collect_problems(problems, source):
        images_by_id: dict[str, tuple[str, StatedSize]] = {}
        for index, image in enumerate(document["images"]):
            image_id, name = str(image["id"]), str(image["file_name"])
            first_name, _ = images_by_id.setdefault(image_id, (name, size_in(image)))
            if first_name != name:
                problem = f"{first_name} and {name} both have the id {image_id}"
                problems.append(f"{source}: images.{index}: {problem}")
        regions_by_id: dict[str, list[LabelledRegion]] = defaultdict(list)
        for index, annotation in enumerate(document["annotations"]):
            with collect_problems(problems, f"{source}: annotations.{index}"):
                image_id = str(annotation["image_id"])
                if image_id not in images_by_id:
                    raise ValueError(f"no image has the id {annotation['image_id']!r}")
                regions_by_id[image_id] += regions_of(annotation, text_in, box_is_corners=False)
        for image_id, (name, size) in images_by_id.items():
            yield ImageEntry(name, regions_by_id[image_id], size)


def regions_of(
    annotation: dict[str, Any], text_in: TextReader, line: int = 0, *, box_is_corners: bool
) -> list[LabelledRegion]:
    """Return the regions of one COCO annotation or MMOCR instance: its outline, or else its `bbox`.

    An outline in several parts is merged into one region. The parts of an ignored annotation stay separate,
    so that the area between them is not ignored too.

    Args:
        annotation: The JSON object.
        text_in: Gives the text, from the annotation's fields.
        line: Its line number in the file, or 0 if the format is not line-based.
        box_is_corners: Whether `bbox` is two corners, as in MMOCR, or a corner and a size, as in COCO.
    """
    is_ignored = is_flag_set(annotation, "iscrowd") or is_flag_set(annotation, "ignore")
    text = IGNORED_TEXT if is_ignored else text_in(annotation_fields(annotation), TEXT_KEYS)
    outlines = annotation.get("polygon") or annotation.get("segmentation")
    is_mask = isinstance(outlines, dict)
    if is_mask and not is_ignored:
        raise ValueError("the segmentation is a run-length mask; export polygons instead")
    if is_mask or not outlines:
        return [LabelledRegion(annotation_box(annotation, box_is_corners), text, line)]
    # A list of numbers or of points is one outline, while a list of longer lists has several parts.
    if "polygon" in annotation or all(np.size(item) <= 2 for item in outlines):
        outlines = [outlines]
    parts = [polygon_of(outline) for outline in outlines]
    if len(parts) > 1 and text != IGNORED_TEXT:
        parts = [join_outlines(parts)]
    return [LabelledRegion(part, text, line) for part in parts]


def annotation_fields(annotation: dict[str, Any]) -> dict[str, Any]:
    """Return an annotation's fields, with those that CVAT and COCO Annotator keep in an inner object."""
    fields = annotation
    for key in ("attributes", "metadata"):
        if isinstance(inner_fields := annotation.get(key), dict):
            fields = {name.lower(): value for name, value in inner_fields.items()} | fields
    return fields


def annotation_box(annotation: dict[str, Any], box_is_corners: bool) -> np.ndarray:
    """Return the four corners of an annotation's `bbox`, rotated by the `rotation` that CVAT may add.

    The last two numbers of `bbox` are the bottom right corner if `box_is_corners`, and otherwise the size.
    """
    pairs = polygon_of(annotation["bbox"])
    if len(pairs) != 2:
        raise ValueError(f"`bbox` must have 4 numbers, not {pairs.size}")
    top_left, second_pair = pairs
    bottom_right = second_pair if box_is_corners else top_left + second_pair
    degrees = float((annotation.get("attributes") or {}).get("rotation") or 0)
    return rotate_about_centre(rectangle(*top_left, *bottom_right), degrees)


LINE_PARSERS = {"jsonl": parse_json_line, "paddleocr": parse_paddle_line}
DOCUMENT_READERS = {"coco": read_coco, "mmocr": read_mmocr, "doctr": read_doctr}
