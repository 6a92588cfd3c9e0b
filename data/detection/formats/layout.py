"""PAGE and ALTO, which describe a page as blocks that hold lines that hold words."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from data.detection.formats.annotations import size_in
from data.detection.formats.reading import Level, Reading
from data.detection.formats.regions import IGNORED_TEXT, LabelledImage, Region, polygon_of, rectangle
from data.detection.formats.xml_tree import child, line_of, place_of, problems_at

ALTO_UNITS = ("pixel", "mm10", "inch1200")
LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class Dialect:
    tags: dict[Level, str]
    outline_of: Callable[[Element], np.ndarray]
    text_of: Callable[[Element], str]


def read_page(root: Element, image: Path, source: Path, reading: Reading) -> LabelledImage:
    page = only_page(root)
    size = size_in(page.attrib, ("imageWidth", "imageHeight"))
    return LabelledImage(image, source, regions_on(page, PAGE, reading), size)


def read_alto(root: Element, image: Path, source: Path, reading: Reading) -> LabelledImage:
    """Lengths on paper become fractions of the page, since an image seldom states its true resolution."""
    page, unit = only_page(root), root.findtext("Description/MeasurementUnit", "mm10").strip().lower()
    size = size_in(page.attrib, ("WIDTH", "HEIGHT"))
    if unit not in ALTO_UNITS:
        raise ValueError(f"the MeasurementUnit must be one of {', '.join(ALTO_UNITS)}, not {unit!r:.30}")
    regions = regions_on(page, ALTO, reading)
    if unit == "pixel":
        return LabelledImage(image, source, regions, size)
    if not size:
        raise ValueError("unless the MeasurementUnit is pixel, <Page> needs its WIDTH and HEIGHT")
    regions = [replace(one, polygon=one.polygon / size) for one in regions]
    return LabelledImage(image, source, regions, size, relative=True)


def only_page(root: Element) -> Element:
    if len(pages := list(root.iter("Page"))) != 1:
        raise ValueError(f"expected one <Page>, found {len(pages)}; save a file for each image")
    return pages[0]


def regions_on(page: Element, dialect: Dialect, reading: Reading) -> list[Region]:
    wanted = dialect.tags[reading.level]
    present = [level for level, tag in dialect.tags.items() if page.find(f".//{tag}") is not None]
    if present and reading.level not in present:
        raise ValueError(f"there is no <{wanted}>; set `level` to {' or '.join(present)}")
    regions = []

    def visit(element: Element) -> None:
        if element.find(f".//{wanted}") is not None or element.tag not in dialect.tags.values():
            for inner in element:
                visit(inner)
            return
        with problems_at(element, reading.problems):
            text = LINE_BREAK.sub(" ", dialect.text_of(element)).strip()
            if element.tag == wanted:
                regions.append(Region(dialect.outline_of(element), text, line_of(element)))
            elif text:  # it must not be learnt as background
                regions.append(Region(dialect.outline_of(element), IGNORED_TEXT, line_of(element)))
                reading.note(f"regions that have text but no <{wanted}>, and are ignored", place_of(element))

    visit(page)
    return regions


def points_in(text: str) -> np.ndarray:
    return polygon_of(re.findall(r"[^\s,()]+", text))


def page_outline(element: Element) -> np.ndarray:
    coords = child(element, "Coords")
    if points := coords.findall("Point"):  # before the version of 2013
        return polygon_of([(point.attrib["x"], point.attrib["y"]) for point in points])
    return points_in(coords.attrib["points"])


def page_text(element: Element) -> str:
    """Of several readings, that with the lowest index is the main one. Without any, its parts' are joined."""
    if readings := element.findall("TextEquiv"):
        main = min(readings, key=lambda one: float(one.get("index", "inf")))
        if (text := main.findtext("Unicode") or main.findtext("PlainText") or "").strip():
            return text
    parts = [page_text(one).strip() for one in element if one.tag in ("TextLine", "Word", "Glyph")]
    return ("" if element.tag == "Word" else " ").join(filter(None, parts))


def alto_outline(element: Element) -> np.ndarray:
    if (polygon := element.find("Shape/Polygon")) is not None:
        return points_in(polygon.attrib["POINTS"])
    left, top, width, height = (float(element.attrib[key]) for key in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
    return rectangle(left, top, left + width, top + height)


def alto_text(element: Element) -> str:
    if element.tag == "TextBlock":
        return " ".join(filter(None, (alto_text(line).strip() for line in element.findall("TextLine"))))
    if element.tag == "String":
        return element.attrib["CONTENT"]
    gap = " " if element.find("SP") is None else ""  # some tools mark no spaces
    starts = {"String": gap, "SP": " ", "HYP": ""}
    return "".join(starts[one.tag] + one.get("CONTENT", "") for one in element if one.tag in starts)


PAGE = Dialect({"block": "TextRegion", "line": "TextLine", "word": "Word"}, page_outline, page_text)
ALTO = Dialect({"block": "TextBlock", "line": "TextLine", "word": "String"}, alto_outline, alto_text)
