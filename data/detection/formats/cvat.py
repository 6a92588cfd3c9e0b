"""CVAT's own XML for images, with all of a dataset's labels."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from data.detection.formats.annotations import Named, is_set, size_in
from data.detection.formats.reading import Reading
from data.detection.formats.regions import IGNORED_TEXT, Region, polygon_of, rectangle, turned
from data.detection.formats.xml_tree import child_texts, line_of, place_of, problems_at

WITHOUT_AREA = ("polyline", "points", "skeleton")


def read_cvat(root: Element, reading: Reading) -> Iterator[tuple[Named, str]]:
    """Each image comes with its subset."""
    if (track := root.find("track")) is not None:
        reading.problems.append(f"{place_of(track)}: tracks are not read; export as `CVAT for images`")
        return
    if root.find("image") is None:
        reading.problems.append(f"{place_of(root)}: there is no <image>; export as `CVAT for images`")
    declared = map(child_texts, root.iterfind("meta//attribute"))
    never_text = {one.get("name", "") for one in declared if one.get("input_type") != "text"}
    for image in root.iterfind("image"):
        regions = []
        for shape in image:
            if shape.tag in WITHOUT_AREA:
                reading.note("lines and points, which have no area and are left out", place_of(shape))
            elif shape.tag != "tag":  # which labels the whole image
                with problems_at(shape, reading.problems):
                    regions.append(region_of(shape, never_text, reading))
        with problems_at(image, reading.problems):
            yield (image.attrib["name"], regions, size_in(image.attrib)), image.get("subset", "")


def region_of(shape: Element, never_text: set[str], reading: Reading) -> Region:
    fields = {one.attrib["name"]: (one.text or "").strip() for one in shape.iterfind("attribute")}
    flags = {name.lower(): value for name, value in fields.items()}
    label = shape.get("label", "").strip()
    if is_set(flags, "ignore") or is_set(flags, "difficult") or label == IGNORED_TEXT:
        text = IGNORED_TEXT
    elif key := reading.text_key(named := {"label": label} | fields):
        text = named[key]
    else:
        text = ""
        for name in fields:
            if fields[name] and name not in never_text and name.lower() not in ("ignore", "difficult"):
                reading.note_unread(name, place_of(shape))
    return Region(outline_of(shape), text, line_of(shape))


def outline_of(shape: Element) -> np.ndarray:
    if shape.tag == "polygon":
        return polygon_of(re.findall(r"[^\s,;]+", shape.attrib["points"]))
    if shape.tag != "box":
        raise ValueError("this shape is not read; draw a box or a polygon")
    box = rectangle(*(float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")))
    return turned(box, float(shape.get("rotation") or 0))
