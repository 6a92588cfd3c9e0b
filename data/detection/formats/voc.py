"""Pascal VOC: an XML file of boxes for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from data.detection.formats.context import ReadContext
from data.detection.formats.fields import is_flag_set, size_in
from data.detection.formats.regions import (
    IGNORED_TEXT,
    LabelledImage,
    LabelledRegion,
    rectangle,
    rotate_about_centre,
)
from data.detection.formats.xml_tree import child_texts, collect_problems_at, line_of, require_child


def read_voc(root: Element, image: Path, source: Path, context: ReadContext) -> LabelledImage:
    """Return `image` with the labels from its Pascal VOC file. `source` is the file, `root` its tree."""
    regions = []
    for element in root.iter("object"):
        with collect_problems_at(element, context.problems):
            regions.append(voc_region(element, context))
    size_element = root.find("size")
    size = None if size_element is None else size_in(child_texts(size_element))
    return LabelledImage(image, source, regions, size, "voc")


def voc_region(element: Element, context: ReadContext) -> LabelledRegion:
    """Return a Pascal VOC <object> as a region. It is ignored if it is `difficult` or has the name ###.

    The benchmark counts pixels from 1, but labelling tools count from 0, so no coordinate is shifted.
    """
    fields = child_texts(element)
    # CVAT writes further fields, such as the text and the rotation, as a list of attributes.
    for attribute in map(child_texts, element.iterfind("attributes/attribute")):
        fields[attribute["name"]] = attribute["value"]
    sides = child_texts(require_child(element, "bndbox"))
    box = rectangle(*(float(sides[key]) for key in ("xmin", "ymin", "xmax", "ymax")))
    text_field = context.find_text_field(fields)
    text = fields[text_field] if text_field else ""
    if is_flag_set(fields, "difficult") or fields.get("name") == IGNORED_TEXT:
        text = IGNORED_TEXT
    outline = rotate_about_centre(box, float(fields.get("rotation") or 0))
    return LabelledRegion(outline, text, line_of(element))
