"""What ImageDataset judges from the files is printed, and a key overrides it."""

import json
import logging
from pathlib import Path

import pytest
from PIL import Image

from concern.errors import InputError
from data.detection.dataset import ImageDataset
from tests.detection.test_label_tools import BOX, CVAT, PAGE, TRIANGLE, VOC, alto, read, results, save, task
from tests.support import only_mistake, write

ROW = "20,10,120,10,120,30,20,30"
PADDLE_LINE = "a.png\t" + json.dumps([{"transcription": "a", "points": BOX}])
JSON_LINE = {"file_name": "a.png", "annotations": [{"polygon": BOX, "text": "a"}]}
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "bbox": [20, 10, 100, 20]}],
}
MMOCR = {"data_list": [{"img_path": "a.png", "instances": [{"bbox": [20, 10, 120, 30]}]}]}
# Each format has a file whose first region is BOX. The name `all` stands for `annotations`.
FILES = {
    "rows": ("a.txt", f"{ROW},a"),
    "total_text": ("a.txt", "x: [[20 120 120 20]], y: [[10 10 30 30]]"),
    "td500": ("a.gt", "0 0 20 10 100 20 0"),
    "labelme": ("a.json", {"shapes": [{"points": BOX}]}),
    "yolo": ("a.txt", "0 0.35 0.2 0.5 0.2"),
    "voc": ("a.xml", VOC),
    "page": ("a.xml", PAGE),
    "alto": ("a.xml", alto()),
    "ppocrlabel": ("Label.txt", PADDLE_LINE),
    "coco": ("all.json", COCO),
    "mmocr": ("all.json", MMOCR),
    "jsonl": ("all.json", JSON_LINE),
    "paddleocr": ("all.txt", PADDLE_LINE),
    "doctr": ("all.json", {"a.png": {"polygons": [BOX]}}),
    "label_studio": ("all.json", [task("a.png", {"result": results("a")})]),
    "cvat": ("all.xml", CVAT.replace(' rotation="90"', "")),
}


@pytest.fixture(autouse=True)
def in_a_folder_with_notices(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "labrig")


def regions_of_a(files, **keys):
    for name in files:
        if name.startswith("all"):
            keys["annotations"] = name
    return read({"a.png": None} | files, **keys)["a.png"]


@pytest.mark.parametrize("label_format", FILES)
def test_each_format_is_printed_unless_it_is_declared(caplog, label_format):
    files = dict([FILES[label_format]])
    regions = regions_of_a(files)
    assert regions[0][0] == BOX and f"`format: {label_format}`" in caplog.text
    caplog.clear()
    assert regions_of_a(files, format=label_format) == regions
    assert "`format:" not in caplog.text


@pytest.mark.parametrize(
    ("label_format", "files", "expected"),
    [
        ("voc", {"a.txt": "", "a.xml": VOC}, (BOX, "")),
        ("labelme", {"a.txt": "a caption", "a.json": {"shapes": [{"points": TRIANGLE}]}}, (TRIANGLE, "")),
        ("td500", {"a.txt": "0 0 20 10 100 20 0"}, (BOX, "")),
        ("rows", {"a.gt": f"{ROW},a"}, (BOX, "a")),
        ("ppocrlabel", {"a.txt": "a caption", "Label.txt": PADDLE_LINE}, (BOX, "a")),
        ("coco", {"all.json": COCO | {"data_list": []}}, (BOX, "")),
        ("jsonl", {"all.json": JSON_LINE | {"images": []}}, (BOX, "a")),
        ("cvat", {"all.export": FILES["cvat"][1]}, (BOX, "up")),
    ],
)
def test_format_overrides_what_the_files_suggest(label_format, files, expected):
    assert regions_of_a(files, format=label_format)[0] == expected


def test_rows_of_tiny_pixels_are_not_taken_for_yolo_when_format_says_so(caplog):
    files = {"a.txt": "0,0,1,0,1,1,0,1,1", "b.png": None, "b.txt": f"{ROW},b"}
    assert regions_of_a(files, format="rows") == [([[0, 0], [1, 0], [1, 1], [0, 1]], "1")]
    regions_of_a(files)
    assert "`format: yolo` (1×) and `format: rows` (1×)" in caplog.text


@pytest.mark.parametrize(
    ("label_format", "files", "message"),
    [
        ("page", {"a.xml": VOC}, "a.xml:1: .*has the `format` voc, not page"),
        ("voc", {"a.txt": ""}, r"no label file in \.: tried a\.png\.xml, a\.xml\."),
        ("yolo", {"other.txt": ""}, "a.png has no label file"),
        ("yolo", {"a.txt": f"{ROW},a"}, "a.txt:1: expected YOLO's class"),
        ("ppocrlabel", {}, "has no Label.txt"),
        ("coco", {"all.json": MMOCR}, "all.json: the key 'images' is missing"),
        ("coco", {"all.json": "{}\n{}"}, "set `format: jsonl`"),
    ],
)
def test_files_of_another_format_are_refused(label_format, files, message):
    with pytest.raises(InputError, match=message):
        regions_of_a(files, format=label_format)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("image_dir: scans, format: yollo", "did you mean `yolo`"),
        ("image_dir: scans, format: coco", "name that file as `annotations`"),
        ("annotations: a.xml, format: voc", "choose from coco, mmocr"),
        ("data_dir: a, data_list: b, annotations: c, format: coco", "`data_dir` needs a label file for each"),
    ],
)
def test_the_check_refuses_a_format_that_does_not_suit_the_other_keys(keys, message):
    definitions = (
        f"{{name: train_data, base: train_data, {keys}}}, {{name: test_data, base: test_data, image_dir: a}}"
    )
    mistake = only_mistake(write("mine.yaml", f"import: [dbnet_cpu]\ndefine: [{definitions}]"))
    assert "mine.yaml:2" in mistake and message in mistake


def test_the_format_and_not_a_stray_key_says_what_a_box_means():
    assert regions_of_a({"all.json": MMOCR}) == [(BOX, "")]
    coco = COCO | {"annotations": [COCO["annotations"][0] | {"bbox_label": 0}]}
    assert regions_of_a({"all.json": coco}) == [(BOX, "")]


def test_a_text_that_is_only_like_the_ignore_mark_can_be_kept(caplog):
    files = {"a.txt": f"{ROW},PIN,####\n{ROW},###\n{ROW},a"}
    assert [text for _, text in regions_of_a(files)] == ["###", "###", "a"]
    assert "`ignore_text: \"###\"`: 1, such as 'PIN,####' in a.txt:1" in caplog.text
    assert [text for _, text in regions_of_a(files, ignore_text="###")] == ["PIN,####", "###", "a"]


def test_the_defaults_for_dbs_layout_are_printed_and_overridden(caplog):
    files = {"dev.txt": "a.png", "test_images/a.png": None, "train_images/a.png": None}
    save(files | {"test_gts/a.txt": f"{ROW},1", "train_gts/a.txt": f"{ROW},0\n{ROW},1"})
    assert [region.text for region in ImageDataset(Path(), Path("dev.txt")).regions(0)] == ["###"]
    assert (
        'dev.txt is read with `split: test`, `format: rows`, `points: 4`, `ignore_text: "1"`' in caplog.text
    )
    caplog.clear()
    declared = ImageDataset(
        Path(), Path("dev.txt"), split="train", format="rows", points=4, ignore_text="###"
    )
    assert [region.text for region in declared.regions(0)] == ["0", "1"]
    assert not caplog.text


def test_the_folder_the_text_field_and_the_orientation_that_are_chosen_are_printed(caplog):
    exif = Image.Exif()
    exif[274] = 6
    save({"images/b.png": None, "labels/a.txt": "0 0.5 0.5 1 1"})
    Image.new("L", (200, 100)).save("images/a.jpg", exif=exif)
    read({}, image_dir="images")
    assert f"`label_dir: {Path('labels').absolute()}`, `format: yolo`, `orientation: upright`" in caplog.text
    regions_of_a({"all.json": [task("a.png", {"result": results("a", field="says")})]})
    assert "`text_field: says`" in caplog.text
