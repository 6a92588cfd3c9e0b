"""PDFs that are written by hand, and long documents."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from PIL import Image, TiffImagePlugin

from concern.errors import InputError
from data.files import pdf
from data.files.pages import pages_of

RED, WHITE = [0, 0, 255], [255, 255, 255]
SQUARE = b"1 0 0 rg 10 10 20 20 re f"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stream(keys, content):
    return b"<<%b/Length %d>>\nstream\n%b\nendstream" % (keys, len(content), content)


def draw(keys=b"", content=SQUARE, more=(), catalogue=b"", tree=b"", is_packed=False):
    """Draw a page of 100 × 50 units at 72 dpi. The objects in `more` are numbered from 5."""
    page = b"<</Type/Page/Parent 2 0 R/Contents 4 0 R%b>>" % keys
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%b>>" % catalogue,
        b"<</Type/Pages/Count 1/Kids[3 0 R]/MediaBox[0 0 100 50]%b>>" % tree,
        None if is_packed else page,
        stream(b"", content),
        *more,
    ]
    if is_packed:
        objects.append(stream(b"/Type/ObjStm/N 1/First 4/Filter/FlateDecode", zlib.compress(b"3 0 " + page)))
    file, table = b"%PDF-1.7\n", bytes(7)
    for number, body in enumerate(objects, 1):
        table += struct.pack(">BIH", *((1, len(file), 0) if body else (2, len(objects), 0)))
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body) if body else b""
    size = len(objects) + 1
    index = stream(b"/Type/XRef/W[1 4 2]/Root 1 0 R/Size %d" % size, table)
    Path("a.pdf").write_bytes(
        file + b"%d 0 obj\n%b\nendobj\nstartxref\n%d\n%%%%EOF" % (size, index, len(file))
    )
    (only_page,) = pages_of(Path("a.pdf"), dpi=72)
    return only_page.read()


def red_box(pixels):
    """Return the size of the page, and the left, top, right and bottom of what is red on it."""
    rows, columns = np.nonzero((pixels == RED).all(axis=2))
    return pixels.shape[1::-1], (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": b"/UserUnit 2.5"},
        {"keys": b"/UserUnit 5 0 R", "more": [b"2.5"]},
        {"keys": b"/UserUnit 2.5", "is_packed": True},
    ],
    ids=["plain", "indirect", "compressed"],
)
def test_a_page_is_measured_in_its_own_unit(options):
    assert red_box(draw(**options)) == ((250, 125), (25, 50, 75, 100))


def test_a_page_is_cropped_and_turned_also_by_keys_that_it_inherits():
    assert red_box(draw(is_packed=True)) == ((100, 50), (10, 20, 30, 40))
    assert red_box(draw(b"/UserUnit 2", tree=b"/CropBox[5 0 65 40]/Rotate 90")) == (
        (80, 120),
        (20, 10, 60, 50),
    )
    assert red_box(draw(b"/CropBox[500 500 -500 -500]/Rotate -180")) == ((100, 50), (70, 10, 90, 30))


def test_annotations_and_form_fields_are_drawn_unless_they_are_hidden():
    look = stream(b"/Subtype/Form/BBox[0 0 100 50]", SQUARE)
    stamp = b"/Annots[<</Subtype/Stamp/Rect[0 0 100 50]/AP<</N 5 0 R>>/F %d>>]"
    assert red_box(draw(stamp % 0, b"", [look]))[1] == (10, 20, 30, 40)
    assert draw(stamp % 2, b"", [look]).min() == 255
    field = b"<</Subtype/Widget/FT/Tx/T(sum)/V(1250)/Rect[0 0 100 50]/DA(/Helv 40 Tf 1 0 0 rg)/P 3 0 R>>"
    filled = draw(b"/Annots[5 0 R]", b"", [field], b"/AcroForm<</Fields[5 0 R]/NeedAppearances true>>")
    assert (filled == RED).all(axis=2).sum() > 100 and filled[2, -3].tolist() == WHITE


def draw_in_form(content, colours=b"[/Indexed/DeviceRGB 0<ff0000>]", picture=b"null"):
    resources = b"/Resources<</ColorSpace<</Own 6 0 R>>/XObject<</P 7 0 R>>>>"
    form = stream(b"/Subtype/Form/BBox[0 0 100 50]" + resources, b"20 0 0 20 10 10 cm " + content)
    return draw(b"/Resources<</XObject<</F 5 0 R>>>>", b"/F Do", [form, colours, picture])


def test_a_picture_in_a_form_is_drawn_in_the_forms_colours_and_refused_only_if_damaged():
    assert red_box(draw_in_form(b"BI /W 1/H 1/BPC 8/CS/Own/F/AHx ID 00> EI"))[1] == (10, 20, 30, 40)
    Image.new("RGB", (8, 8), "black").save(jpeg := io.BytesIO(), "JPEG")
    inline = b"BI /W 8/H 8/BPC 8/CS/Own/F[/AHx/DCT] ID %b> EI" % jpeg.getvalue().hex().encode()
    assert draw_in_form(inline, b"/DeviceRGB")[30, 20].tolist() == [0, 0, 0]
    keys = b"/Subtype/Image/Width 8/Height 8/BitsPerComponent 8/ColorSpace/DeviceRGB/Filter/DCTDecode"
    with pytest.raises(InputError, match="cannot be decoded"):
        draw_in_form(b"/P Do", picture=stream(keys, bytes(300)))


def shades(count, mode="L"):
    return [Image.new(mode, (8, 8), grey) for grey in range(count)]


def save_pages(name, images, **options):
    images[0].save(name, save_all=True, append_images=images[1:], **options)
    return pages_of(Path(name), dpi=72)


def test_a_long_pdf_is_opened_once_for_many_pages_and_a_changed_one_anew(monkeypatch):
    pages = save_pages("a.pdf", shades(30), quality=100)
    documents, open_document = [], pdf.open_document
    monkeypatch.setattr(pdf, "OPEN_PAGES", 20)
    monkeypatch.setattr(
        pdf, "open_document", lambda path: documents.append(open_document(path)) or documents[-1]
    )
    assert [page.read()[0, 0, 0] for page in pages] == list(range(30))
    assert len(documents) == 2 and not any(document.raw for document in documents)
    pages[0].read()
    with pypdfium2.PdfDocument("a.pdf") as document:
        document.del_page(0)
        document.save("b.pdf")
    Path("b.pdf").replace("a.pdf")
    assert pages_of(Path("a.pdf"), dpi=72)[0].read()[0, 0, 0] == 1


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_a_tiffs_page_is_read_without_reading_those_before_it(monkeypatch, options):
    pages = save_pages("a.tif", shades(30), **options)
    loads, load = [], TiffImagePlugin.ImageFileDirectory_v2.load
    monkeypatch.setattr(
        TiffImagePlugin.ImageFileDirectory_v2, "load", lambda tags, file: loads.append(1) or load(tags, file)
    )
    assert pages[28].read()[0, 0, 0] == 28 and 0 < len(loads) < 6
