"""Pascal VOC: an XML file of boxes for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from data.detection.formats.annotations import is_set, size_in
from data.detection.formats.reading import Reading
from data.detection.formats.regions import IGNORED_TEXT, LabelledImage, Region, rectangle, turned
from data.detection.formats.xml_tree import child, child_texts, line_of, problems_at


def read_voc(root: Element, image: Path, source: Path, reading: Reading) -> LabelledImage:
    regions = []
    for element in root.iter("object"):
        with problems_at(element, reading.problems):
            regions.append(region_of(element, reading))
    size = root.find("size")
    return LabelledImage(image, source, regions, None if size is None else size_in(child_texts(size)), "VOC")


def region_of(element: Element, reading: Reading) -> Region:
    """The benchmark counts pixels from 1, but labelling tools do not, so no number is shifted."""
    fields = child_texts(element)
    for attribute in map(child_texts, element.iterfind("attributes/attribute")):  # CVAT's
        fields[attribute["name"]] = attribute["value"]
    sides = child_texts(child(element, "bndbox"))
    box = rectangle(*(float(sides[key]) for key in ("xmin", "ymin", "xmax", "ymax")))
    text = fields[key] if (key := reading.text_key(fields)) else ""
    ignored = is_set(fields, "difficult") or fields.get("name") == IGNORED_TEXT
    outline = turned(box, float(fields.get("rotation") or 0))
    return Region(outline, IGNORED_TEXT if ignored else text, line_of(element))
