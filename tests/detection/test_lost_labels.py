"""No label is lost, misplaced or taken from the wrong field."""

import json

import pytest
import shapely

from concern.errors import InputError
from tests.data.support import warnings
from tests.detection.test_label_keys import FILES
from tests.detection.test_label_tools import BOX, STATED, read, results, task

LOWER_BOX = [[x, y + 50] for x, y in BOX]
YOLO = FILES["yolo"][1]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(files, **keys):
    return [text for regions in read(files, **keys).values() for _, text in regions]


def test_misnamed_yolo_files_do_not_leave_their_images_without_text():
    files = {f"images/{name}.png": None for name in "abc"} | {"labels/a.txt": YOLO}
    with pytest.raises(InputError, match=r"(?s)2 images.*b_png\.txt has labels, but no image"):
        read(files | {"labels/b_png.txt": YOLO, "labels/c.txt.txt": YOLO}, image_dir="images")


@pytest.mark.parametrize("label_format", [name for name, (file, _) in FILES.items() if file.startswith("a.")])
def test_a_label_file_without_its_image_counts_as_a_missing_image(label_format):
    name, content = FILES[label_format]
    with pytest.raises(InputError, match=r"(?s)`skip_unreadable`.*lost\.\w+ has labels"):
        read({"a.png": None, name: content, name.replace("a.", "lost."): content})
    assert list(read({}, skip_unreadable=1)) == ["a.png"]


@pytest.mark.parametrize("label_format", [name for name, (file, _) in FILES.items() if file[:2] != "a."])
def test_an_entry_without_its_image_stops_the_run(label_format):
    name, content = FILES[label_format]
    with pytest.raises(InputError, match=r"there is no image .*a\.png"):
        read({"b.png": None, name: content}, **({} if name == "Label.txt" else {"annotations": name}))


def test_notes_and_the_labels_of_a_neighbouring_folder_are_not_lost_labels(caplog):
    files = {
        "train/a.png": None,
        "val/b.png": None,
        "gt/a.txt": YOLO,
        "gt/b.txt": YOLO,
        "gt/a.xml": FILES["voc"][1],
    }
    files |= {"gt/README.txt": "10 pages, 2024", "gt/notes.json": {"year": 2024}, "gt/gone.txt": ""}
    assert list(read(files, image_dir="train", label_dir="gt")) == ["train/a.png"]
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("shapes", "keys", "expected"),
    [
        ([("text", "one"), ("text", ""), ("text", None), ("###", "blur")], {}, ["one", "", "", "###"]),
        ([("key", "Sum"), ("value", "12"), ("value", "13")], {}, ["Sum", "12", "13"]),
        ([("one", "blurred"), ("two", ""), ("three", "blurred")], {}, ["one", "two", "three"]),
        ([("one", "blurred")], {}, ["one"]),
        ([("text", "one"), ("blur", "two")], {"ignore_text": "blur"}, ["one", "###"]),
        ([("key", "Sum")], {"text_field": "description"}, ["Sum"]),
        ([("text", "one")], {"text_field": "label"}, ["text"]),
    ],
)
def test_labelmes_text_is_its_label_or_its_description(shapes, keys, expected):
    files = {}
    for index, (label, description) in enumerate(shapes):
        shape = {"label": label, "description": description, "points": BOX}
        files |= {f"{index}.png": None, f"{index}.json": {"shapes": [shape]}}
    assert texts(files, **keys) == expected


def file_with(label_format, fields):
    label = {"image_id": 1, "points": BOX, "polygon": BOX, "geometry": [20, 10, 120, 30]} | fields
    return {
        "labelme": {"shapes": [label]},
        "coco": {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [label]},
        "jsonl": {"file_name": "a.png", "annotations": [label]},
        "mmocr": {"data_list": [{"img_path": "a.png", "instances": [label]}]},
        "paddleocr": f"a.png\t{json.dumps([label])}",
        "doctr": {"a.png": {"typed_words": [label]}},
    }[label_format]


@pytest.mark.parametrize("label_format", ["labelme", "coco", "jsonl", "mmocr", "paddleocr", "doctr"])
def test_text_field_chooses_among_the_fields_of_any_json(label_format):
    keys = {} if label_format == "labelme" else {"annotations": "a.json"}
    fields = {"transcription": "usual", "value": "usual", "Truth": "named"}
    assert texts({"a.png": None, "a.json": file_with(label_format, fields)}, **keys) == ["usual"]
    assert texts({}, text_field="truth", **keys) == ["named"]
    with pytest.raises(InputError, match="no label has the `text_field` true; choose from Truth"):
        read({}, text_field="true", **keys)


def test_the_inner_fields_of_cvats_coco_and_of_label_studio_are_read():
    coco = file_with("coco", {"attributes": {"Text": "one", "occluded": False}})
    assert texts({"a.png": None, "all.json": coco}, annotations="all.json") == ["one"]
    files = {
        "all.json": [task("a.png", {"result": [results("")[0] | STATED | {"meta": {"text": ["note"]}}]})]
    }
    assert texts(files, annotations="all.json", text_field="meta") == ["note"]
    assert texts(files, annotations="all.json", text_field="label") == ["Text"]


def test_corners_that_are_listed_row_by_row_give_boxes():
    rows = "20,10,120,10,20,30,120,30,one\n20,60,120,60,20,80,120,80,two\n20,10,120,10,120,30,20,30,three"
    assert read({"a.png": None, "a.txt": rows})["a.png"] == [(BOX, "one"), (LOWER_BOX, "two"), (BOX, "three")]


def test_doctrs_coordinates_may_be_fractions():
    labels = {
        "a.png": {"typed_words": [{"geometry": [0.1, 0.1, 0.6, 0.3], "value": "word"}]},
        "b.png": {"polygons": [[[0.1, 0.1], [0.6, 0.3]]]},
    }
    found = read(dict.fromkeys(labels) | {"all.json": labels}, annotations="all.json")
    assert found == {"a.png": [(BOX, "word")], "b.png": [(BOX, "")]}


def test_the_entries_of_one_image_are_joined_unless_they_compete():
    def entries(*labels):
        records = [
            {"file_name": "a.png", "annotations": [{"polygon": box, "text": text}]} for box, text in labels
        ]
        return read(
            {"a.png": None, "all.jsonl": "\n".join(map(json.dumps, records))}, annotations="all.jsonl"
        )

    assert entries((BOX, "one"), (LOWER_BOX, "two")) == {"a.png": [(BOX, "one"), (LOWER_BOX, "two")]}
    with pytest.raises(InputError, match="label the same text differently"):
        entries((BOX, "one"), (BOX, "won"))


@pytest.mark.parametrize(
    ("size", "keys", "corner"),
    [
        ((400, 200), {}, [60, 15]),
        ((400, 200), {"scale_labels": False}, [120, 30]),
        ((400, 100), {"scale_labels": True}, [60, 30]),
        ((100, 50), {}, [120, 30]),
        ((201, 99), {}, [120, 30]),
    ],
)
def test_labels_follow_an_image_that_was_resized(size, keys, corner):
    document = {"imageWidth": size[0], "imageHeight": size[1], "shapes": [{"points": BOX}]}
    ((points, _),) = read({"a.png": None, "a.json": document}, **keys)["a.png"]
    assert points[2] == corner


def test_a_box_with_its_corners_out_of_order_is_mended_unless_a_number_may_be_mistyped():
    mistyped = [[20, 10], [120, 10], [12, 30], [20, 30]]
    boxes = [BOX] * 3 + [[BOX[index] for index in order] for order in ([0, 1, 3, 2], [0, 2, 1, 3])]
    rows = "\n".join("".join(f"{x},{y}," for x, y in box) + "word" for box in [*boxes, mistyped])
    assert read({"a.png": None, "a.txt": rows})["a.png"] == [(BOX, "word")] * 5 + [(mistyped, "word")]


def test_a_polygon_whose_lower_edge_runs_like_its_upper_one_is_mended():
    upper, lower = [[20, 20], [70, 10], [120, 20]], [[20, 40], [70, 30], [120, 40]]
    outline = upper + lower[::-1]
    rows = "\n".join("".join(f"{x},{y}," for x, y in points) + "word" for points in [outline, upper + lower])
    sound, mended = (points for points, _ in read({"a.png": None, "a.txt": rows})["a.png"])
    assert sound == outline
    assert shapely.Polygon(mended).equals(shapely.Polygon(outline))
