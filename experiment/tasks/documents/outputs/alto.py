"""Writing OCR results as ALTO 4 XML, with a file for each page."""

import zlib
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from concern import __version__
from concern.files import write_bytes
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.layout import Box, lines_of, words_of
from experiment.tasks.documents.outputs.writer import PageResult, Writer

NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"


class AltoWriter(Writer):
    """Writes an ALTO XML file for each page.

    People correct ALTO files by hand. So each file ends in a checksum, and is overwritten only if that
    checksum shows it to be unedited.
    """

    def write(self, result: PageResult) -> None:
        path = self.folder / f"{result.stem}.xml"
        if path.exists() and not is_untouched(path):
            self.skipped_pages.append(result.stem)
            return
        root = Element("alto", xmlns=NAMESPACE)
        root.append(description_element(result))
        SubElement(root, "Layout").append(page_element(result))
        indent(root, " ")
        content = tostring(root, "UTF-8", xml_declaration=True) + b"\n"
        write_bytes(path, content + checksum_comment(content))


def checksum_comment(content: bytes) -> bytes:
    """Return the XML comment with the checksum of `content`, which ends the file. Its length is constant."""
    return f"<!-- CRC-32 as labrig wrote it: {zlib.crc32(content):08x} -->\n".encode()


def is_untouched(path: Path) -> bool:
    """Return whether an ALTO file is still exactly as labrig wrote it."""
    content = path.read_bytes()
    return content.endswith(checksum_comment(content[: -len(checksum_comment(b""))]))


def description_element(result: PageResult) -> Element:
    """Return the `Description` of a page: its unit, its source file and the software that read it."""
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
    """Return ALTO's `Page` element, with a `TextBlock` for each row of side-by-side regions."""
    width, height = result.size
    number = result.page.number or 1
    page = Element("Page", ID="page", PHYSICAL_IMG_NR=str(number), WIDTH=str(width), HEIGHT=str(height))
    space = SubElement(page, "PrintSpace", position(Box(0, 0, width, height)))
    for count, line in enumerate(lines_of(result), 1):
        box = Box.around([region.points for region in line])
        block = SubElement(space, "TextBlock", position(box), ID=f"block_{count}")
        if line[0].rotation:
            block.set("ROTATION", str(line[0].rotation))
        block.extend(line_element(region, f"line_{count}_{place}") for place, region in enumerate(line, 1))
    return page


def line_element(region: Region, name: str) -> Element:
    """Return ALTO's `TextLine` for a region, with the id `name`, the outline and a `String` for each word."""
    line_box = Box.around([region.points])
    line = Element("TextLine", position(line_box), ID=name)
    points = " ".join(f"{x},{y}" for x, y in region.points.tolist())
    SubElement(SubElement(line, "Shape"), "Polygon", POINTS=points)
    confidence = {} if region.text_score is None else {"WC": f"{region.text_score:.4f}"}
    words = list(words_of(region)) or [("", line_box)]  # ALTO requires a String in every line.
    for place, (word, box) in enumerate(words):
        if place:
            SubElement(line, "SP")
        SubElement(line, "String", {"CONTENT": word} | position(box) | confidence)
    return line


def position(box: Box) -> dict[str, str]:
    """Return ALTO's attributes for the position and the size of a box."""
    width, height = box.right - box.left, box.bottom - box.top
    return {"HPOS": str(box.left), "VPOS": str(box.top), "WIDTH": str(width), "HEIGHT": str(height)}
