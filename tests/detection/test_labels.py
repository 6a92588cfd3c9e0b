import json
import re

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from concern.errors import InputError
from data.combined import JoinedDataset
from data.detection.dataset import ImageDataset
from data.detection.formats.annotations import read_annotations
from data.detection.formats.rows import read_rows
from data.files.images import read_image
from data.splitting import SplitDataset
from tests.data.support import warnings

QUAD = "10,20,90,20,90,40,10,40"
HEXAGON = "10,20,50,18,90,20,90,40,50,42,10,40"


def read(folder, content, points=None):
    file = folder / "labels.txt"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    dataset = ImageDataset(image_dir=folder_of(folder, {"labels.png": None}), points=points)
    return [(len(region.polygon), region.text) for region in dataset.regions(0)]


def folder_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image = cv2.imencode(".png", np.zeros((50, 100, 3), np.uint8))[1].tobytes()
        (folder / name).write_bytes(image if text is None else text.encode())
    return folder


@pytest.mark.parametrize(
    "text", ["red,green,blue", "12,500,000", "B1,", "1,007.50", "27,JALAN 13,", "7", "", "a\0"]
)
def test_commas_stay_in_the_text(tmp_path, text):
    assert read(tmp_path, f"{QUAD},{text}") == [(4, text)]
    assert read(tmp_path, f"{HEXAGON},curved\n{QUAD},{text}") == [(6, "curved"), (4, text)]


def test_files_as_people_save_them(tmp_path):
    spaced = QUAD.replace(",", " , ")
    content = f'\ufeff{QUAD},one\r\n\r\n,,,,\r\n {spaced} , ### \r\n{QUAD},"a,b"\r\n{QUAD}'
    assert read(tmp_path, content) == [(4, "one"), (4, "###"), (4, "a,b"), (4, "")]


@pytest.mark.parametrize("separator", [";", "\t", " ", '","'])
def test_other_separators(tmp_path, separator):
    quote = '"' * ('"' in separator)
    row = quote + separator.join([*QUAD.split(","), "red, green"]) + quote
    assert read(tmp_path, row) == [(4, "red, green")]


@pytest.mark.parametrize("text", ["Latin,###", '"###"', "#######", "###,"])
def test_other_spellings_of_ignore(tmp_path, text):
    assert read(tmp_path, f"{QUAD},{text}\n{QUAD},#1") == [(4, "###"), (4, "#1")]


def test_what_looks_wrong_is_not_passed_over(tmp_path, caplog):
    shapes = {
        "imageWidth": 640,
        "imageHeight": 480,
        "shapes": [{"label": "x", "points": [[1, 1], [9, 1], [9, 9]]}],
    }
    files = {"a.png": None, "a.json": json.dumps(shapes), "sub/b.png": None, "c.pdf": ""}
    ImageDataset(
        image_dir=folder_of(tmp_path / "one", files | {"d.png": None, "d.txt": f"{HEXAGON},x"}),
        points=4,
        scale_labels=False,
    )
    assert all(words in caplog.text for words in ("c.pdf, sub", "`points: 4`"))
    with pytest.raises(InputError, match=r"labelled at 640 × 480\. Set `scale_labels`"):
        ImageDataset(image_dir=tmp_path / "one")
    with pytest.raises(InputError, match="from 0 to 1"):
        read(tmp_path, "0.1,0.1,0.5,0.1,0.5,0.2,0.1,0.2,x")


def test_a_cvat_box_keeps_its_rotation():
    label = {"bbox": [0, 0, 8, 2], "attributes": {"rotation": 90}}
    ((_, (region,), _),) = read_annotations(
        json.dumps({"file_name": "a", "annotations": [label]}), "labels", []
    )
    assert region.polygon == pytest.approx(np.array([[5, -3], [5, 5], [3, 5], [3, -3]]))


def test_a_flag_written_as_text_is_still_a_flag():
    labels = [{"iscrowd": flag, "bbox": [0, 0, 4, 4]} for flag in ("0", "1", "false")]
    ((_, regions, _),) = read_annotations(json.dumps({"file_name": "a", "annotations": labels}), "labels", [])
    assert [region.text for region in regions] == ["", "###", ""]


def test_an_ambiguous_row_names_the_option_that_settles_it(tmp_path):
    content = f"{QUAD},word\n" * 30 + f"{QUAD},12,14,High Street"
    with pytest.raises(InputError, match=r"labels.txt:31: .*`points`"):
        read(tmp_path, content)
    assert read(tmp_path, content, 4)[-1] == (4, "12,14,High Street")
    assert read(tmp_path, content, "any")[-1] == (5, "High Street")


def test_bad_rows_are_told_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)labels.txt:1: expected 8.*labels.txt:3: .*two corners"):
        read(tmp_path, f"x1,y1\n{QUAD},fine\n1,2,3,4,short")
    with pytest.raises(InputError, match=r"labels.txt is not utf-8 text.*`encoding`"):
        read(tmp_path, f"{QUAD},café".encode("latin-1"))


@given(
    st.lists(st.tuples(st.integers(-999, 9999), st.integers(-999, 9999)), min_size=3, max_size=12),
    st.text(st.characters(categories=["L", "N", "P"], exclude_characters='"#'), max_size=20),
)
def test_a_written_row_reads_back(points, text):
    row = ",".join(str(n) for point in points for n in point) + f",{text}"
    (region,) = read_rows(row, "a.txt", len(points), False, [])
    assert (region.polygon.tolist(), region.text) == ([list(point) for point in points], text)


@given(st.text('0123456789,,,,.-e# \n"a', max_size=80), st.sampled_from([None, 4, "any"]))
def test_any_text_is_read_or_refused(tmp_path, content, points):
    rows = [line for line in content.split("\n") if line.strip(", ")]
    try:
        assert len(read(tmp_path, content, points)) == len(rows)
    except InputError as error:
        assert re.search(r"labels\.txt:\d+: |^every (label's text is ###|coordinate is from)", str(error))


def test_label_files_are_found_by_any_usual_name_and_may_be_empty(tmp_path):
    files = {"a.JPG": None, "b.png": None, "c.png": None, "._a.JPG": "junk"}
    files |= {"a.jpg.txt": f"{QUAD},a", "gt_b.txt": f"{QUAD},b\n{QUAD},###", "c.CSV": ""}
    dataset = ImageDataset(image_dir=folder_of(tmp_path, files))
    assert [[line["text"] for line in dataset[index]["lines"]] for index in range(3)] == [
        ["a"],
        ["b", "###"],
        [],
    ]


def test_missing_files_are_told_together(tmp_path):
    files = {"train_list.txt": "a.png\r\ngone.png\r\n", "train_images/a.png": None, "train_gts/other.txt": ""}
    with pytest.raises(InputError, match=r"(?s)a.png has no label file.*no image .*gone.png"):
        ImageDataset(folder_of(tmp_path, files), tmp_path / "train_list.txt")


def test_labels_that_are_all_ignored_and_damaged_images_are_refused(tmp_path):
    with pytest.raises(InputError, match="every label's text is ###"):
        ImageDataset(image_dir=folder_of(tmp_path / "one", {"a.png": None, "a.txt": f"{QUAD},###"}))
    with pytest.raises(InputError, match=r"a\.png is damaged"):
        ImageDataset(image_dir=folder_of(tmp_path / "two", {"a.png": "", "a.txt": f"{QUAD},a"}))[0]


def test_real_datasets_are_read_without_options(shared):
    def sizes(dataset):
        return [len(region.polygon) for index in range(len(dataset)) for region in dataset.regions(index)]

    receipts, icdar, curved = (
        shared / "data" / name for name in ("receipts/train", "icdar2015", "total_text")
    )
    assert set(sizes(ImageDataset(image_dir=receipts / "img", label_dir=receipts / "box"))) == {4}
    assert sizes(ImageDataset(icdar, icdar / "test_list.txt")) == [4] * 5230
    rows = [row for file in sorted((curved / "train_gts").iterdir()) for row in file.read_text().splitlines()]
    assert len(sizes(dataset := ImageDataset(curved, curved / "train_list.txt"))) == len(rows)
    assert max(sizes(dataset)) > 10


def regions_by_image(dataset):
    return {
        dataset.labels.images[index].rpartition("/")[2]: [
            (region.polygon.tolist(), region.text == "###") for region in dataset.regions(index)
        ]
        for index in range(len(dataset))
    }


def test_every_format_gives_the_same_regions(shared):
    ten, icdar = shared / "data/formats/ten-images", shared / "data/icdar2015"
    expected = regions_by_image(ImageDataset(image_dir=ten / "imgs/test", label_dir=ten / "annotations/test"))
    assert len(expected) == 10 and all(expected.values())
    for options in (
        {"image_dir": ten / "imgs/test", "label_dir": ten / "labelme"},
        {"annotations": ten / "instances_test.json", "image_dir": ten / "imgs"},
        {"annotations": ten / "instances_test.txt", "image_dir": ten / "imgs"},
        {"annotations": ten / "textdet_test.json"},
    ):
        assert regions_by_image(ImageDataset(**options)) == expected, options
    paddle = ImageDataset(annotations=shared / "data/formats/paddle_icdar2015_test.txt", image_dir=icdar)
    assert regions_by_image(paddle) == regions_by_image(ImageDataset(icdar, icdar / "test_list.txt"))


def test_td500_total_text_and_dbs_flags(tmp_path):
    files = {"a.JPG": None, "a.gt": "0 0 10 20 80 20 1.5707963\n1 1 0 0 4 4 0", "b.png": None}
    files["poly_gt_b.txt"] = "x: [[1 9\n 9]], y: [[1 1 9]], ornt: [u'c'], transcriptions: [u'a,b']\n"
    files["poly_gt_b.txt"] += "x: [[1 9 9]], y: [[1 1 9]], ornt: [u'#'], transcriptions: [u'#']"
    dataset = ImageDataset(image_dir=folder_of(tmp_path / "own", files))
    assert dataset.regions(0)[0].polygon == pytest.approx(
        np.array([[60, -10], [60, 70], [40, 70], [40, -10]])
    )
    assert [one.text for index in (0, 1) for one in dataset.regions(index)] == ["", "###", "a,b", "###"]
    files = {"test_list.txt": "a.png", "test_images/a.png": None, "test_gts/a.png.txt": f"{QUAD},0\n{QUAD},1"}
    flagged = ImageDataset(folder_of(tmp_path, files), tmp_path / "test_list.txt")
    assert [one.text for one in flagged.regions(0)] == ["0", "###"]


KEYS = (
    "images annotations data_list instances img_path file_name id image_id bbox polygon segmentation points"
)
JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.floats() | st.text("a1", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
)


@given(
    JSON,
    st.sampled_from(
        ["{}", '{{"images": [{{"id": 0, "file_name": "a"}}], "annotations": [{}]}}', "a.png\t[{}]"]
    ),
)
def test_any_json_is_read_or_refused_with_its_place(value, frame):
    problems = []
    read = list(read_annotations(frame.format(json.dumps(value)), "labels", problems))
    is_empty_dataset = not frame.startswith(("a.png", "{{")) and isinstance(value, dict)
    assert read or problems or is_empty_dataset
    assert all(np.isfinite(region.polygon).all() for _, regions, _ in read for region in regions)
    assert all(problem.startswith("labels") for problem in problems)


def test_unreadable_images_are_told_together_or_skipped_up_to_a_bound(tmp_path, caplog):
    folder_of(tmp_path, {"a.png": None, "b.png": "junk", **{f"{name}.txt": f"{QUAD},x" for name in "abcd"}})
    noise = cv2.imencode(".jpg", np.random.default_rng(0).integers(255, size=(99, 99, 3), dtype=np.uint8))[1]
    (tmp_path / "c.jpg").write_bytes(noise.tobytes()[:-3000])
    Image.new("1", (33_000, 2)).save(tmp_path / "d.png")
    with pytest.raises(
        InputError, match=r"(?s)3 images.*b.png is damaged.*c.jpg is damaged.*d.png passes the limit"
    ):
        ImageDataset(image_dir=tmp_path, skip_unreadable=2)
    assert len(ImageDataset(image_dir=tmp_path, skip_unreadable=3)) == 1
    assert "skipping 3 images" in caplog.text


def test_grey_deep_transparent_and_large_images(tmp_path):
    cases = {
        "grey.png": (np.full((4, 4), 100, np.uint8), 100),
        "deep.png": (np.full((4, 4, 3), 100 * 257, np.uint16), 100),
        "clear.png": (np.zeros((4, 4, 4), np.uint8), 255),
        "large.jpg": (np.full((7000, 5000), 100, np.uint8), 100),
    }
    for name, (pixels, value) in cases.items():
        cv2.imwrite(str(tmp_path / name), pixels)
        image = read_image(tmp_path / name)
        assert (image.shape, image.dtype, image.min(), image.max()) == (
            (*pixels.shape[:2], 3),
            np.uint8,
            value,
            value,
        )


def test_exif_rotation_is_applied_only_for_labelme_or_when_asked(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    shapes = {"shapes": [{"label": "x", "shape_type": "rectangle", "points": [[9, 8], [1, 2]]}]}
    folder_of(tmp_path, {"a.txt": f"{QUAD},x", "b.json": json.dumps(shapes)})
    for name in "ab":
        Image.new("RGB", (100, 50)).save(tmp_path / f"{name}.jpg", exif=exif)
    dataset = ImageDataset(image_dir=tmp_path)
    assert [dataset[index]["image"].shape[0] for index in (0, 1)] == [50, 100]
    assert dataset.regions(1)[0].polygon.tolist() == [[1, 2], [9, 2], [9, 8], [1, 8]]
    assert ImageDataset(image_dir=tmp_path, orientation="upright")[0]["image"].shape[0] == 100


def test_datasets_join_and_split():
    joined = JoinedDataset([range(7), range(7, 20)])
    rest, held_out = (list(SplitDataset(joined, part, 0.25, seed=3)) for part in ("rest", "held_out"))
    assert (sorted(rest + held_out), len(held_out)) == (list(range(20)), 5)
    assert held_out != list(SplitDataset(joined, "held_out", 0.25, seed=4))


@pytest.mark.parametrize(("other", "label"), [("a.jpg", "a.txt"), ("gt_a.png", "gt_a.txt")])
def test_images_that_take_one_label_file_are_refused(tmp_path, other, label):
    with pytest.raises(InputError) as error:
        ImageDataset(image_dir=folder_of(tmp_path, {"a.png": None, other: None, label: f"{QUAD},x"}))
    told = str(error.value).replace(f"{tmp_path}/", "")
    assert f"{' and '.join(sorted(['a.png', other]))} both take {label}" in told


def test_an_image_listed_twice_shares_its_labels_with_no_other(tmp_path, caplog):
    files = {"test_list.txt": "a.png\na.png", "test_images/a.png": None, "test_gts/a.txt": f"{QUAD},x"}
    assert len(ImageDataset(folder_of(tmp_path, files), tmp_path / "test_list.txt")) == 2
    assert not warnings(caplog)


def test_entries_may_share_an_image_but_not_an_id(tmp_path):
    coco = {"images": [{"id": 1, "file_name": name} for name in ("a.png", "b.png")], "annotations": []}
    folder_of(tmp_path, {"a.png": None, "[b].png": None, "coco.json": json.dumps(coco)})
    with pytest.raises(InputError, match=r"images\.1: a\.png and b\.png both have the id 1"):
        ImageDataset(annotations=tmp_path / "coco.json")
    folder_of(tmp_path, {"Label.txt": "[b].png\t[]\na.png\t[]\na.png\t[]"})
    assert len(ImageDataset(annotations=tmp_path / "Label.txt")) == 3


def test_a_text_in_json_may_be_null_or_have_spaces_around_it():
    labels = [{"text": text, "bbox": [0, 0, 4, 4]} for text in (None, " ### ", 0)]
    ((_, regions, _),) = read_annotations(json.dumps({"file_name": "a", "annotations": labels}), "labels", [])
    assert [region.text for region in regions] == ["", "###", "0"]
