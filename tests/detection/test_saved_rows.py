"""Rows of coordinates as spreadsheets save them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from data.detection.formats.rows import has_stray_fifth_point, read_rows
from data.detection.formats.yolo import read_yolo
from experiment.tasks.documents.outputs.records import row_with_text

BOX = [10.5, 20, 90, 20, 90, 40, 10.5, 40]
COMMAS = "10.5,20,90,20,90,40,10.5,40"
TABS = COMMAS.replace(",", "\t")
SEMICOLONS = COMMAS.replace(",", ";").replace(".", ",")
HEADER = "x1,y1,x2,y2,x3,y3,x4,y4"


def read(content, points=None, polygons=False):
    """Return the regions of a label file, and its problems."""
    problems = []
    return read_rows(content, "a.txt", points, polygons, problems), "\n".join(problems)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (f'{TABS}\t"1,5"\n{TABS}\t"3"" nail"\n{TABS}\t"Stop"', ["1,5", '3" nail', '"Stop"']),
        (f'{COMMAS},"3"" nail"\n{COMMAS},3" nail', ['3" nail', '3" nail']),
        (f"sep=;\n{SEMICOLONS};1,5\n{SEMICOLONS};NET", ["1,5", "NET"]),
        (f"{COMMAS.replace(',', ' ')} 1,5 2,5", ["1,5 2,5"]),
        (f"{COMMAS},NET,,\n{COMMAS},5, High St, Bath\n{COMMAS},VAT,,", ["NET", "5, High St, Bath", "VAT"]),
        (f"{COMMAS},Ann,\n{COMMAS},Bob,\n{COMMAS},NET", ["Ann,", "Bob,", "NET"]),
        (f"{COMMAS},7,00\n{COMMAS},7,05 EUR\n{COMMAS},7,05,EUR", ["7,00", "7,05 EUR", "7,05,EUR"]),
        (f'Page 1\n\nText,By,{HEADER.upper()}\n"1,5",Ann,{COMMAS}\nNET,Bob,{COMMAS}', ["1,5", "NET"]),
        (f"{HEADER}\n{COMMAS}", [""]),
    ],
)
def test_the_box_and_the_text_are_as_they_were_typed(content, texts):
    regions, problems = read(content)
    assert not problems
    assert [(region.polygon.ravel().tolist(), region.text) for region in regions] == [(BOX, t) for t in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("10\t20\t1,200\t20\t1,200\t40\t10\t40\tNET", "thousands"),
        ("10,5;20;1.200;20;1.200;40;10,5;40;NET", "thousands"),
        ("1,2;3,2;5,2;7,2;7,4;5,4;3,4;1,4;NET", "between x and y; set `points`"),
        (f"{HEADER},one,two\n{COMMAS},a,b", "a.txt:1: .*remove any heading"),
    ],
)
def test_a_row_with_two_readings_is_refused(content, message):
    assert re.search(message, read(content)[1])


def test_a_price_with_its_currency_is_no_fifth_point_among_polygons():
    (region,), _ = read("400,600,460,600,460,620,400,620,7,95,EUR", polygons=True)
    assert has_stray_fifth_point(region)


def test_yolo_may_have_decimal_commas():
    (region,) = read_yolo("0 0,5 0,5 0,5 1", "a.txt", [])
    assert region.polygon.tolist() == [[0.25, 0], [0.75, 0], [0.75, 1], [0.25, 1]]


@pytest.mark.parametrize("text", ['"a""b"', '"Stop"', '"1,5"', "1,5", '3" nail'])
def test_a_written_row_is_read_back(text):
    row = row_with_text(SimpleNamespace(points=np.reshape(BOX, (4, 2)), text=text))
    assert [region.text for region in read(row)[0]] == [text]
