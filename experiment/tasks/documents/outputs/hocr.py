"""Writing OCR results as hOCR 1.2, a file per document. Like Tesseract's, each is both HTML and XML."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from concern import __version__
from concern.files import atomically
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.layout import Box, lines_of, words_of
from experiment.tasks.documents.outputs.writer import PageResult, Writer

HEAD = """\
<!DOCTYPE html>
<html xmlns="http://www.w3.org/1999/xhtml">
<head>
<meta http-equiv="Content-Type" content="text/html; charset=utf-8"/>
<title>{title}</title>
<meta name="ocr-system" content="labrig {version}"/>
<meta name="ocr-capabilities" content="ocr_page ocr_carea ocr_par ocr_line ocrx_word ocrp_poly"/>
</head>
<body>
"""
# These characters would end a property or its string, or are not printable. hOCR has no escape syntax of its
# own, so they are percent-encoded as in a URL.
UNSAFE_IN_PATH = re.compile(r'[%";\\\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]')


class HocrWriter(Writer):
    """Appends each page to its document's hOCR file, which appears only when the document is complete."""

    document = ""

    def write(self, result: PageResult) -> None:
        if result.document != self.document:
            self.open_files.close()
            path = self.folder / f"res_{result.document}.hocr"
            self.file = self.open_files.enter_context(hocr_file(path, result.page.path.name))
            self.document = result.document
        page = page_element(result)
        indent(page, " ")
        self.file.write(tostring(page, "utf-8", short_empty_elements=False) + b"\n")  # HTML has no <span/>.


@contextmanager
def hocr_file(path: Path, title: str) -> Iterator[BinaryIO]:
    """Open an hOCR file and write its header. After the block, write the closing tags and save it."""
    with atomically(path) as file:
        file.write(HEAD.format(title=escape(printable(title)), version=__version__).encode())
        yield file
        file.write(b"</body>\n</html>\n")


def page_element(result: PageResult) -> Element:
    """Return hOCR's `ocr_page` element, with an `ocr_par` per row of regions and an id on every element."""
    number = result.page.number or 1
    dpi = result.page.dpi
    image = UNSAFE_IN_PATH.sub(lambda match: quote(os.fsencode(match[0])), result.page.path.as_posix())
    properties = [f'image "{image}"', bbox(Box(0, 0, *result.size)), f"ppageno {number - 1}"]
    if dpi:
        properties.append(f"scan_res {dpi:.0f} {dpi:.0f}")
    page = Element("div", attributes("ocr_page", *properties))
    if result.regions:
        area = SubElement(page, "div", attributes("ocr_carea", bbox_around(result.regions)))
        for line in lines_of(result):
            SubElement(area, "p", attributes("ocr_par", bbox_around(line))).extend(map(line_element, line))
    for count, element in enumerate(page.iter()):
        element.set("id", f"{element.attrib['class'].partition('_')[2]}_{number}_{count}")
    return page


def line_element(region: Region) -> Element:
    """Return the `ocr_line` for a region, with an `ocrx_word` for each of its words."""
    properties = [bbox_around([region]), "poly " + " ".join(map(str, region.points.ravel().tolist()))]
    if region.rotation:
        properties.append(f"textangle {region.rotation}")
    line = Element("span", attributes("ocr_line", *properties))
    confidence = [] if region.text_score is None else [f"x_wconf {100 * region.text_score:.0f}"]
    for word, box in words_of(region):
        SubElement(line, "span", attributes("ocrx_word", bbox(box), *confidence)).text = word
    return line


def attributes(kind: str, *properties: str) -> dict[str, str]:
    """Return the attributes of an hOCR element: its kind as `class`, and its properties as `title`."""
    return {"class": kind, "title": "; ".join(properties)}


def bbox_around(regions: list[Region]) -> str:
    """Return the hOCR property `bbox` for the smallest box around these regions."""
    return bbox(Box.around([region.points for region in regions]))


def bbox(box: Box) -> str:
    """Return a box as the hOCR property `bbox`."""
    return "bbox " + " ".join(map(str, box))
