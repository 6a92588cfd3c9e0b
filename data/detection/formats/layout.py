"""PAGE and ALTO: two XML formats that describe a page as blocks, which hold lines, which hold words."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from data.detection.formats.context import Level, ReadContext
from data.detection.formats.fields import size_in
from data.detection.formats.regions import IGNORED_TEXT, LabelledImage, LabelledRegion, polygon_of, rectangle
from data.detection.formats.xml_tree import collect_problems_at, line_of, place_of, require_child

ALTO_UNITS = ("pixel", "mm10", "inch1200")
LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class LayoutFormat:
    """How PAGE and ALTO differ: the tag of each level, and how an element's outline and text are read."""

    tags: dict[Level, str]
    outline_of: Callable[[Element], np.ndarray]
    text_of: Callable[[Element], str]


def read_page_xml(root: Element, image: Path, source: Path, context: ReadContext) -> LabelledImage:
    """Return `image` with the labels from its PAGE XML file. `source` is the file, and `root` its tree."""
    page = only_page(root)
    size = size_in(page.attrib, ("imageWidth", "imageHeight"))
    return LabelledImage(image, source, regions_on(page, PAGE, context), size, "page")


def read_alto(root: Element, image: Path, source: Path, context: ReadContext) -> LabelledImage:
    """Return `image` with the labels from its ALTO file. `source` is the file, and `root` its tree.

    Coordinates in physical units become fractions of the page, since an image seldom states its true
    resolution.
    """
    page = only_page(root)
    unit = root.findtext("Description/MeasurementUnit", "mm10").strip().lower()
    size = size_in(page.attrib, ("WIDTH", "HEIGHT"))
    if unit not in ALTO_UNITS:
        raise ValueError(f"the MeasurementUnit must be one of {', '.join(ALTO_UNITS)}, not {unit!r:.30}")
    regions = regions_on(page, ALTO, context)
    if unit == "pixel":
        return LabelledImage(image, source, regions, size, "alto")
    if not size:
        raise ValueError("unless the MeasurementUnit is pixel, <Page> needs its WIDTH and HEIGHT")
    regions = [replace(region, polygon=region.polygon / size) for region in regions]
    return LabelledImage(image, source, regions, size, "alto", is_relative=True)


def only_page(root: Element) -> Element:
    """Return the <Page> element of a file, or raise a ValueError unless it has exactly one."""
    pages = list(root.iter("Page"))
    if len(pages) != 1:
        raise ValueError(f"expected one <Page>, found {len(pages)}; save a file for each image")
    return pages[0]


def regions_on(page: Element, layout: LayoutFormat, context: ReadContext) -> list[LabelledRegion]:
    """Return a region for each block, line or word on a PAGE or ALTO page, depending on `context.level`.

    Text that is labelled only at a coarser level, such as a line without words, becomes an ignored region, so
    that it is not learnt as background. Raise a ValueError if the page has elements of other levels, but none
    of the requested level.
    """
    wanted_tag = layout.tags[context.level]
    levels_present = [level for level, tag in layout.tags.items() if page.find(f".//{tag}") is not None]
    if levels_present and context.level not in levels_present:
        raise ValueError(f"there is no <{wanted_tag}>; set `level` to {' or '.join(levels_present)}")
    regions = []

    def add_regions_in(element: Element) -> None:
        """Append the text element to `regions`, or recurse into its children if it is a container."""
        if element.find(f".//{wanted_tag}") is not None or element.tag not in layout.tags.values():
            for child in element:
                add_regions_in(child)
            return
        with collect_problems_at(element, context.problems):
            text = LINE_BREAK.sub(" ", layout.text_of(element)).strip()
            if element.tag == wanted_tag:
                regions.append(LabelledRegion(layout.outline_of(element), text, line_of(element)))
            elif text:
                regions.append(LabelledRegion(layout.outline_of(element), IGNORED_TEXT, line_of(element)))
                subject = f"regions that have text but no <{wanted_tag}>, and are ignored"
                context.count_warning(subject, place_of(element))

    add_regions_in(page)
    return regions


def parse_points(text: str) -> np.ndarray:
    """Parse a polygon such as "1,2 3,4", whose numbers are separated by spaces, commas or parentheses."""
    return polygon_of(re.findall(r"[^\s,()]+", text))


def page_xml_outline(element: Element) -> np.ndarray:
    """Return the polygon in the <Coords> of a PAGE XML element."""
    coords = require_child(element, "Coords")
    if points := coords.findall("Point"):  # PAGE listed its points as elements before its version of 2013.
        return polygon_of([(point.attrib["x"], point.attrib["y"]) for point in points])
    return parse_points(coords.attrib["points"])


def page_xml_text(element: Element) -> str:
    """Return the text of a PAGE XML element, from the transcription with the lowest `index`.

    An element without a transcription gets the joined texts of its lines, words or glyphs.
    """
    if transcriptions := element.findall("TextEquiv"):
        main = min(transcriptions, key=lambda transcription: float(transcription.get("index", "inf")))
        text = main.findtext("Unicode") or main.findtext("PlainText") or ""
        if text.strip():
            return text
    parts = [page_xml_text(child).strip() for child in element if child.tag in ("TextLine", "Word", "Glyph")]
    separator = "" if element.tag == "Word" else " "
    return separator.join(part for part in parts if part)


def alto_outline(element: Element) -> np.ndarray:
    """Return the polygon of an ALTO element, or the corners of its box if it has no polygon."""
    if (polygon := element.find("Shape/Polygon")) is not None:
        return parse_points(polygon.attrib["POINTS"])
    left, top, width, height = (float(element.attrib[key]) for key in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
    return rectangle(left, top, left + width, top + height)


def alto_text(element: Element) -> str:
    """Return the text of an ALTO block, line or word. A line's text may start with a space."""
    if element.tag == "TextBlock":
        lines = [alto_text(line).strip() for line in element.findall("TextLine")]
        return " ".join(line for line in lines if line)
    if element.tag == "String":
        return element.attrib["CONTENT"]
    # Some tools write no <SP> elements for spaces. In that case a space is put before every word.
    before_word = " " if element.find("SP") is None else ""
    prefixes = {"String": before_word, "SP": " ", "HYP": ""}
    return "".join(
        prefixes[child.tag] + child.get("CONTENT", "") for child in element if child.tag in prefixes
    )


PAGE = LayoutFormat(
    {"block": "TextRegion", "line": "TextLine", "word": "Word"}, page_xml_outline, page_xml_text
)
ALTO = LayoutFormat({"block": "TextBlock", "line": "TextLine", "word": "String"}, alto_outline, alto_text)
