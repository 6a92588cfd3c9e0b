import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concern.errors import InputError
from data.detection.dataset import ImageDataset
from data.detection.rows import read_labels

QUAD = "10,20,90,20,90,40,10,40"
HEXAGON = "10,20,50,18,90,20,90,40,50,42,10,40"


def read(folder, content, points=None):
    file = folder / "labels.txt"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    (regions,) = read_labels([file], points, "utf-8-sig")
    return [(len(region.polygon), region.text) for region in regions]


def folder_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image = cv2.imencode(".png", np.zeros((50, 100, 3), np.uint8))[1].tobytes()
        (folder / name).write_bytes(image if text is None else text.encode())
    return folder


@pytest.mark.parametrize("text", ["red,green,blue", "12,500,000", "B1,", "1,007.50", "27,JALAN 13,", "7", ""])
def test_commas_stay_in_the_text(tmp_path, text):
    assert read(tmp_path, f"{QUAD},{text}") == [(4, text)]
    assert read(tmp_path, f"{HEXAGON},curved\n{QUAD},{text}") == [(6, "curved"), (4, text)]


def test_files_as_people_save_them(tmp_path):
    spaced = QUAD.replace(",", " , ")
    content = f'\ufeff{QUAD},one\r\n\r\n,,,,\r\n {spaced} , ### \r\n{QUAD},"a,b"\r\n{QUAD}'
    assert read(tmp_path, content) == [(4, "one"), (4, "###"), (4, "a,b"), (4, "")]


def test_an_ambiguous_row_names_the_option_that_settles_it(tmp_path):
    content = f"{QUAD},word\n" * 30 + f"{QUAD},12,14,High Street"
    with pytest.raises(InputError, match=r"labels.txt:31: .*`points`"):
        read(tmp_path, content)
    assert read(tmp_path, content, 4)[-1] == (4, "12,14,High Street")
    assert read(tmp_path, content, "any")[-1] == (5, "High Street")


def test_bad_rows_are_told_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)labels.txt:1: expected 8.*labels.txt:3: expected 8"):
        read(tmp_path, f"x1,y1\n{QUAD},fine\n1,2,3,4,short")
    with pytest.raises(InputError, match=r"labels.txt is not utf-8 text.*`encoding`"):
        read(tmp_path, f"{QUAD},café".encode("latin-1"))


@given(
    st.lists(st.tuples(st.integers(-999, 9999), st.integers(-999, 9999)), min_size=3, max_size=12),
    st.text(st.characters(categories=["L", "N", "P"], exclude_characters='"#'), max_size=20),
)
def test_a_written_row_reads_back(tmp_path, points, text):
    (tmp_path / "a.txt").write_text(",".join(str(n) for point in points for n in point) + f",{text}", "utf-8")
    ((region,),) = read_labels([tmp_path / "a.txt"], len(points), "utf-8")
    assert (region.polygon.tolist(), region.text) == ([list(point) for point in points], text)


@given(st.text('0123456789,,,,.-e# \n"a', max_size=80), st.sampled_from([None, 4, "any"]))
def test_any_text_is_read_or_refused(tmp_path, content, points):
    try:
        assert all(count >= 1 for count, _ in read(tmp_path, content, points))
    except InputError as error:
        assert "labels.txt:" in str(error)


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
        return [size for _, ends, _ in dataset.labels for size in np.diff(ends, prepend=0)]

    receipts, icdar, curved = (
        shared / "data" / name for name in ("receipts/train", "icdar2015", "total_text")
    )
    assert set(sizes(ImageDataset(image_dir=receipts / "img", label_dir=receipts / "box"))) == {4}
    assert sizes(ImageDataset(icdar, icdar / "test_list.txt")) == [4] * 5230
    rows = [row for file in sorted((curved / "train_gts").iterdir()) for row in file.read_text().splitlines()]
    assert len(sizes(dataset := ImageDataset(curved, curved / "train_list.txt"))) == len(rows)
    assert max(sizes(dataset)) > 10
