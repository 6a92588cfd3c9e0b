"""LabelMe's JSON file for each image, as LabelMe and X-AnyLabeling write it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from data.detection.formats.fields import TEXT_KEYS, TextReader, as_text, is_flag_set, size_in, usual_text
from data.detection.formats.regions import (
    IGNORED_TEXT,
    LabelledRegion,
    StatedSize,
    collect_problems,
    polygon_of,
    rectangle,
)

OUTLINES = ("polygon", "oriented_rectangle", "rotation")  # X-AnyLabeling writes the last of these.
OCR_CLASS = "text"  # X-AnyLabeling gives this `label` to a shape whose text is in its `description`.


def read_labelme(
    text: str, source: Path, problems: list[str], text_key: str = "label", text_in: TextReader = usual_text
) -> tuple[list[LabelledRegion], StatedSize]:
    """Return the regions in a LabelMe file and its stated image size, and report errors in `problems`.

    `text_in` gives a shape's text, for which `text_key` is the field to read by default.
    """
    regions = []
    size = None
    with collect_problems(problems, source):
        document = json.loads(text)
        size = size_in(document, ("imageWidth", "imageHeight"))
        for index, shape in enumerate(document["shapes"]):
            with collect_problems(problems, f"{source}: shapes.{index}"):
                shape_text = text_in(fields_of(shape), (text_key,))
                regions.append(
                    LabelledRegion(outline_of(shape), IGNORED_TEXT if is_ignored(shape) else shape_text)
                )
    return regions, size


def choose_text_key(file_texts: Iterable[str]) -> str:
    """Return the field that holds the transcriptions, given the texts of all of a dataset's LabelMe files.

    It is a field with a name such as `text` if any shape fills one. Otherwise the `description` may be the
    transcription or a remark, and the `label` may be the transcription or a class. Descriptions are taken
    if the labels name the class `text`, or if at least half of the shapes have one and they vary more than
    the labels do.
    """
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for file_text in file_texts:
        with collect_problems([], ""):  # `read_labelme` reports a malformed file.
            for shape in json.loads(file_text)["shapes"]:
                if not is_ignored(shape):
                    fields = fields_of(shape)
                    for key in (*TEXT_KEYS, "label", "description"):
                        value_counts[key][as_text(fields.get(key))] += 1
    shape_count = value_counts["label"].total()
    for counts in value_counts.values():
        del counts[""]
    for key in TEXT_KEYS:
        if value_counts[key]:
            return key
    labels, descriptions = value_counts["label"], value_counts["description"]
    if descriptions and 2 * labels[OCR_CLASS] >= labels.total():
        return "description"
    if 2 * descriptions.total() >= shape_count and len(descriptions) > len(labels):
        return "description"
    return "label"


def fields_of(shape: dict[str, Any]) -> dict[str, Any]:
    """Return a shape's fields, with those that X-AnyLabeling keeps under `attributes`."""
    attributes = shape.get("attributes")
    return attributes | shape if isinstance(attributes, dict) else shape


def is_ignored(shape: dict[str, Any]) -> bool:
    """Return whether a shape is `difficult`, or has the label ###."""
    return is_flag_set(shape, "difficult") or as_text(shape.get("label")) == IGNORED_TEXT


def outline_of(shape: dict[str, Any]) -> np.ndarray:
    """Return the outline of a polygon or a rectangle, or raise a ValueError for any other shape."""
    points = polygon_of(shape["points"])
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "rectangle":
        return rectangle(*np.min(points, axis=0), *np.max(points, axis=0))
    if shape_type not in OUTLINES:
        raise ValueError(f"a {shape_type} is not a region; draw a polygon or a rectangle")
    return points
