"""ALTO 4, with a file for each page."""

import zlib
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from concern import __version__
from concern.files import atomically
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.layout import Box, lines_of, words_of
from experiment.tasks.documents.outputs.writer import PageResult, Writer

NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"


class AltoWriter(Writer):
    """People correct ALTO files too, so each ends in a checksum, and is replaced only while that holds."""

    def write(self, result: PageResult) -> None:
        path = self.folder / f"{result.stem}.xml"
        if path.exists() and not is_untouched(path):
            self.kept.append(result.stem)
            return
        root = Element("alto", xmlns=NAMESPACE)
        root.append(description_element(result))
        SubElement(root, "Layout").append(page_element(result))
        indent(root, " ")
        content = tostring(root, "UTF-8", xml_declaration=True) + b"\n"
        with atomically(path) as file:
            file.write(content + checksum(content))


def checksum(content: bytes) -> bytes:
    return f"<!-- CRC-32 as labrig wrote it: {zlib.crc32(content):08x} -->\n".encode()


def is_untouched(path: Path) -> bool:
    saved = path.read_bytes()
    return saved.endswith(checksum(saved[: -len(checksum(b""))]))


def description_element(result: PageResult) -> Element:
    description = Element("Description")
    SubElement(description, "MeasurementUnit").text = "pixel"
    source = SubElement(description, "sourceImageInformation")
    SubElement(source, "fileName").text = printable(result.page.path.name)
    processing = SubElement(description, "Processing", ID="processing")
    if result.page.dpi:
        SubElement(processing, "processingStepSettings").text = f"dpi: {result.page.dpi:g}"
    software = SubElement(processing, "processingSoftware")
    SubElement(software, "softwareName").text = "labrig"
    SubElement(software, "softwareVersion").text = __version__
    return description


def page_element(result: PageResult) -> Element:
    (width, height), number = result.size, result.page.number or 1
    page = Element("Page", ID="page", PHYSICAL_IMG_NR=str(number), WIDTH=str(width), HEIGHT=str(height))
    space = SubElement(page, "PrintSpace", position(Box(0, 0, width, height)))
    for count, line in enumerate(lines_of(result), 1):
        box = Box.around([one.points for one in line])
        block = SubElement(space, "TextBlock", position(box), ID=f"block_{count}")
        if line[0].rotation:
            block.set("ROTATION", str(line[0].rotation))
        block.extend(line_element(one, f"line_{count}_{place}") for place, one in enumerate(line, 1))
    return page


def line_element(region: Region, name: str) -> Element:
    whole = Box.around([region.points])
    line = Element("TextLine", position(whole), ID=name)
    points = " ".join(f"{x},{y}" for x, y in region.points.tolist())
    SubElement(SubElement(line, "Shape"), "Polygon", POINTS=points)
    confidence = {} if region.text_score is None else {"WC": f"{region.text_score:.4f}"}
    for place, (word, box) in enumerate(list(words_of(region)) or [("", whole)]):  # a line must hold a String
        if place:
            SubElement(line, "SP")
        SubElement(line, "String", {"CONTENT": word} | position(box) | confidence)
    return line


def position(box: Box) -> dict[str, str]:
    width, height = box.right - box.left, box.bottom - box.top
    return {"HPOS": str(box.left), "VPOS": str(box.top), "WIDTH": str(width), "HEIGHT": str(height)}
