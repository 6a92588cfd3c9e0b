"""The XML that CVAT exports as "CVAT for images": one file with the labels of a whole dataset."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from data.detection.formats.context import ReadContext
from data.detection.formats.fields import is_flag_set, size_in
from data.detection.formats.regions import (
    IGNORED_TEXT,
    ImageEntry,
    LabelledRegion,
    polygon_of,
    rectangle,
    rotate_about_centre,
)
from data.detection.formats.xml_tree import child_texts, collect_problems_at, line_of, place_of

SHAPES_WITHOUT_AREA = ("polyline", "points", "skeleton")
IGNORE_FLAGS = ("ignore", "difficult")


def read_cvat(root: Element, context: ReadContext) -> Iterator[tuple[ImageEntry, str]]:
    """Yield `(entry, subset)` for each image of a CVAT file. A subset is a name like "train", or ""."""
    if (track := root.find("track")) is not None:
        context.problems.append(f"{place_of(track)}: tracks are not read; export as `CVAT for images`")
        return
    if root.find("image") is None:
        context.problems.append(f"{place_of(root)}: there is no <image>; export as `CVAT for images`")
    declarations = map(child_texts, root.iterfind("meta//attribute"))
    non_text_attributes = {
        declaration.get("name", "") for declaration in declarations if declaration.get("input_type") != "text"
    }
    for image in root.iterfind("image"):
        regions = []
        for shape in image:
            if shape.tag in SHAPES_WITHOUT_AREA:
                subject = "lines and points, which have no area and are left out"
                context.count_warning(subject, place_of(shape))
            elif shape.tag != "tag":  # A <tag> labels the whole image.
                with collect_problems_at(shape, context.problems):
                    text = cvat_text(shape, non_text_attributes, context)
                    regions.append(LabelledRegion(cvat_outline(shape), text, line_of(shape)))
        with collect_problems_at(image, context.problems):
            yield ImageEntry(image.attrib["name"], regions, size_in(image.attrib)), image.get("subset", "")


def cvat_text(shape: Element, non_text_attributes: set[str], context: ReadContext) -> str:
    """Return the text of a CVAT shape: ### if it is marked as ignored, and "" if it has no text field.

    If it has no text field, a warning is counted for each non-empty attribute that might be the text. There
    is no warning for `non_text_attributes`, which the file declares as checkboxes, numbers or choices.
    """
    attributes = {child.attrib["name"]: (child.text or "").strip() for child in shape.iterfind("attribute")}
    flags = {name.lower(): value for name, value in attributes.items()}
    label = shape.get("label", "").strip()
    if any(is_flag_set(flags, flag) for flag in IGNORE_FLAGS) or label == IGNORED_TEXT:
        return IGNORED_TEXT
    fields = {"label": label} | attributes
    if text_field := context.find_text_field(fields):
        return fields[text_field]
    for name, value in attributes.items():
        if value and name not in non_text_attributes and name.lower() not in IGNORE_FLAGS:
            context.count_unread_field(name, place_of(shape))
    return ""


def cvat_outline(shape: Element) -> np.ndarray:
    """Return the points of a CVAT <polygon> or <box>, or raise a ValueError for any other shape."""
    if shape.tag == "polygon":
        return polygon_of(re.findall(r"[^\s,;]+", shape.attrib["points"]))
    if shape.tag != "box":
        raise ValueError("this shape is not read; draw a box or a polygon")
    box = rectangle(*(float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")))
    return rotate_about_centre(box, float(shape.get("rotation") or 0))
