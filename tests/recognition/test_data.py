"""Lines from lists, from pages and from fonts."""

import csv
import json
import logging
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from concern.errors import InputError
from concern.imaging.geometry import rotation, transform
from concern.imaging.lines import clean_text, prepare_line
from data.combined import JoinedDataset
from data.loading.length_batches import LengthBatches
from data.recognition.corners import outlines_from_top_left
from data.recognition.cropped import CroppedLines
from data.recognition.listed import ListedLines
from data.recognition.lists import read_list
from data.recognition.rendered import RenderedLines
from data.recognition.wear import WearLine
from data.splitting import SplitDataset
from tests.support import only_mistake, variant, write

DEJAVU = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
LINES = {"a.png": 'a 12" pie, 1,50', "b c.JPG": "007", "d.png": "naïve; 中"}
LISTS = {
    "paddle.txt": 'a.png\ta 12" pie, 1,50\nb c.JPG\t007\nd.png\tnaïve; 中\n',
    "spaces.txt": '\ufeffimage text\r\na.png a 12" pie, 1,50\r\n\r\nb c.JPG  007 \r\n.\\d.png naïve; 中',
    "icdar.txt": 'a.png, "a 12\\" pie, 1,50"\nb c.JPG, "007"\nd.png, "nai\u0308ve; 中"\n',
    "plain.csv": 'a.png,"a 12"" pie, 1,50"\nb c.JPG,007\n,\nd.png,naïve; 中,\n',
    "excel.CSV": '\ufeffText;N;Image\r\n"a 12"" pie, 1,50";1;a.png\r\n007;2;b c.JPG\r\n"naïve; 中";3;d.png',
    "doctr.json": json.dumps(LINES),
    "mmocr.json": json.dumps(
        {"data_list": [{"img_path": name, "instances": [{"text": text}]} for name, text in LINES.items()]}
    ),
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": name, "text": text}) for name, text in LINES.items()
    ),
}


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(LINES, 1):
        cv2.imwrite(name, np.full((16, 100 * number), 255, np.uint8))


def labels(dataset):
    return {Path(sample["filename"]).name: sample["text"] for sample in dataset}


@pytest.mark.parametrize("name", LISTS)
def test_each_kind_of_list_gives_the_same_lines(images, name):
    Path(name).write_bytes(LISTS[name].encode())
    dataset = ListedLines(Path(name))
    assert (labels(dataset), list(dataset.lengths)) == (LINES, [200, 400, 600])


def test_texts_may_lie_beside_their_images(images):
    for (name, text), suffix in zip(LINES.items(), (".gt.txt", ".TXT", ".txt"), strict=True):
        write(Path(name).stem + suffix, f"{text}\n")
    assert labels(ListedLines(image_dir=Path())) == LINES


@given(
    st.lists(st.text("a1 ,;\t\"'\\é\u2028", min_size=1).filter(clean_text), min_size=1),
    st.sampled_from(",;\t"),
)
def test_a_table_gives_back_what_was_written_to_it(tmp_path_factory, texts, separator):
    file, problems = tmp_path_factory.getbasetemp() / "table.csv", []
    with file.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table, delimiter=separator).writerows(("a.png", text) for text in texts)
    read = [clean_text(entry.text) for entry in read_list(file, "utf-8", problems)]
    assert (read, problems) == ([clean_text(text) for text in texts], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", "a.png one\nd two\nz.png three", r"(?s)list.txt:2: a row is.*list.txt:3: there is no"),
        ("list.txt", "a.png\tone\t0.9", "list.txt:1: more than two columns"),
        ("list.csv", "filename,words\na.png,1,50", "list.csv:2: more than 2 columns"),
        ("list.csv", 'a.png,"one\nd.png,two"', "list.csv:1: a text in quotes runs on"),
        ("list.csv", 'a.png,one\nd.png,"A" grade', "list.csv:2: .*fix its quotes"),
        ("list.jsonl", '{"filename": "a.png"}', "list.jsonl:1: needs one `filename` and one `text`"),
        ("list.json", "[" * 100_000, "nested too deeply"),
        ("list.txt", "a.png\t###", "no image with a text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_list_that_would_be_misread_is_refused_with_its_place(images, name, content, message):
    with pytest.raises(InputError, match=message):
        ListedLines(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "keys", "text"),
    [
        ("list.txt", 'a.png,"1,50"', {"format": "csv"}, "1,50"),
        ("list.csv", 'a.png,"A" grade, 1', {"format": "rows"}, '"A" grade, 1'),
        ("list.txt", 'a.png\t"Hello"', {"format": "rows"}, '"Hello"'),
        ("list.txt", 'a.png, "Hello"\nd.png, ###', {"format": "quoted_rows"}, "Hello"),
        ("list.json", '{"file": "a.png", "text": "x"}\n', {"format": "jsonl"}, "x"),
        ("list.txt", "a.png , and so", {"separator": "space"}, ", and so"),
        ("list.csv", "note;file;text\nwas z.png, blurred;a.png;x", {"separator": "semicolon"}, "x"),
        ("list.csv", "file,label,words\na.png,price,1.50", {"text_field": "words"}, "1.50"),
        ("list.csv", "filename,crop,text\nd.png,a.png,x", {"image_field": "Crop"}, "x"),
        ("list.jsonl", '{"file": "a.png", "text": "ocr", "truth": "x"}', {"text_field": "truth"}, "x"),
    ],
)
def test_a_key_overrides_what_the_list_suggests(images, name, content, keys, text):
    assert labels(ListedLines(write(name, content), **keys)) == {"a.png": text}


def test_what_is_judged_from_a_list_is_printed_unless_it_is_declared(images, caplog):
    caplog.set_level(logging.INFO, "labrig")
    ListedLines(write("list.txt", 'a.png, "x"'))
    assert "list.txt is read with `separator: comma`, `format: quoted_rows` by default" in caplog.text
    ListedLines(write("list.csv", "Image;Label\na.png;x"))
    assert "`format: csv`, `separator: semicolon`, `image_field: Image`, `text_field: Label`" in caplog.text
    caplog.clear()
    ListedLines(
        Path("list.csv"), format="csv", separator="semicolon", image_field="image", text_field="label"
    )
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        (
            "list.csv",
            "file,label,words\na.png,price,1.50",
            {},
            "`label` or `words`; name one as `text_field`",
        ),
        ("list.csv", "file,words\na.png,x", {"text_field": "word"}, "list.csv:1: .*did you mean `words`"),
        ("list.txt", "a.png x", {"text_field": "words"}, "`text_field` has no effect"),
        ("list.json", '{"a.png": "x"}', {"separator": "tab"}, "`separator` has no effect"),
        ("list.txt", "a.png x", {"separator": "bar"}, "list.txt:1: .*a bar and the text"),
    ],
)
def test_a_list_that_its_keys_do_not_settle_is_refused(images, name, content, keys, message):
    with pytest.raises(InputError, match=message):
        ListedLines(write(name, content), **keys)


def test_the_check_refuses_a_format_without_a_list(project):
    file = variant("define: [{name: points, class: ListedLines, image_dir: lines, format: csv}]")
    assert "name the list as `annotations`" in only_mistake(file)


@pytest.mark.parametrize(("keys", "shape"), [({}, (64, 16)), ({"orientation": "stored"}, (16, 64))])
def test_a_rotated_photo_of_a_line_is_read_as_orientation_says(images, caplog, keys, shape):
    caplog.set_level(logging.INFO, "labrig")
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (64, 16)).save("e.jpg", exif=exif)
    dataset = ListedLines(write("list.txt", "e.jpg x"), **keys)
    assert (dataset[0]["image"].shape[:2], dataset.lengths[0]) == (shape, 32 * shape[1] // shape[0])
    assert f"`orientation: {keys.get('orientation', 'upright')}`: 1" in caplog.text


def test_a_users_pages_may_have_a_load_method_of_another_meaning():
    class Pages(list):
        def load(self, path):
            return cv2.imread(path)

    box = [(0, 0), (40, 0), (40, 10), (0, 10)]
    page = {"image": np.zeros((20, 50, 3), np.uint8), "lines": [{"poly": box, "text": "abc"}]}
    assert list(CroppedLines(Pages([page])).texts) == ["abc"]


def test_labels_that_are_empty_or_too_long_for_their_image_are_counted(images, caplog):
    dataset = ListedLines(write("list.txt", f"a.png\t{'x' * 26}\nb c.JPG\t{'x' * 26}\nd.png\t\n"))
    assert len(dataset) == 2
    assert "1 of 2 labels are too long" in caplog.text and "a.png: 'xxx" in caplog.text
    assert "1 images have no text and are left out; see list.txt:3" in caplog.text


@given(st.floats(-40, 40), st.integers(0, 3), st.booleans(), st.sampled_from([8, 30, 200]))
def test_a_box_is_read_from_its_top_left_whatever_corner_it_starts_at(angle, first, backwards, width):
    box, other = (
        transform(np.array([(0, 0), (side, 0), (side, 20), (0, 20)]), rotation(angle)).astype(np.float32)
        for side in (width, 400)
    )
    given_as = np.roll(box[::-1] if backwards else box, first, axis=0)
    regions = [{"poly": other, "text": "a long line"}, {"poly": given_as, "text": "1" * (width // 8)}]
    np.testing.assert_array_equal(outlines_from_top_left(regions)[1], box)


def test_a_region_of_a_page_is_cut_out_straight(caplog):
    line = RenderedLines(1)[0]
    height, width = line["image"].shape[:2]
    matrix = rotation(20)
    matrix[:2, 2] = 200
    page = cv2.warpAffine(line["image"], matrix[:2], (900, 600), borderValue=(255, 255, 255))
    box = transform(np.array([(0, 0), (width, 0), (width, height), (0, height)]), matrix)
    pages = [{"image": page, "lines": [{"poly": box, "text": text} for text in ("###", line["text"], "")]}]
    for jitter in (0, 0.3):
        dataset = CroppedLines(pages, jitter)
        assert (len(dataset), dataset.texts[0]) == (1, line["text"])
        cut = cv2.resize(dataset.load(0)["image"], (width, height))
        assert np.corrcoef(cut.ravel(), line["image"].ravel())[0, 1] > 0.85
    assert len({dataset.draw_sample(0, np.random.default_rng(seed))["image"].shape for seed in range(5)}) > 1
    assert "1 regions have no text" in caplog.text


def test_rendered_lines_use_only_fonts_that_have_their_characters(tmp_path, caplog):
    text = write(tmp_path / "text.txt", "да нет\nאבג דה\n漢字\nplain words\n")
    words = {
        word
        for sample in RenderedLines(60, text, fonts=[DEJAVU], made_up=0)
        for word in sample["text"].split()
    }
    assert words == {"да", "нет", "אבג", "דה", "plain", "words"}
    assert "2 words of the text are not rendered" in caplog.text and "漢" in caplog.text
    with pytest.raises(InputError, match="add to `fonts`"):
        RenderedLines(1, write(tmp_path / "text.txt", "да нет"))


@given(st.integers(1, 70), st.integers(1, 300), st.integers(0, 1000))
def test_wear_keeps_a_line_of_any_size_usable(height, width, seed):
    rng = np.random.default_rng(seed)
    sample = {"image": rng.integers(256, size=(height, width, 3), dtype=np.uint8), "rng": rng}
    worn = WearLine(p=1)(sample)["image"]
    assert (worn.dtype, len(worn)) == (np.uint8, height) and np.isfinite(prepare_line(worn, 32)).all()


def test_joined_and_split_lines_are_batched_by_width_and_have_all_characters(tmp_path):
    one, other = (RenderedLines(100, write(tmp_path / "text.txt", text)) for text in ("a bb ccc", "1 22 333"))
    dataset = SplitDataset(JoinedDataset([one, other]), "rest")
    batches = [
        dataset.collate([dataset[index] for index in indices])
        for indices in LengthBatches(dataset, batch_size=10)
    ]
    assert batches[0]["characters"].keys() == set("abc 123")
    assert np.median([np.ptp(batch["width"].numpy()) for batch in batches]) <= 8
    with pytest.raises(InputError, match=r"heights \[16, 32\]"):
        JoinedDataset([one, RenderedLines(1, height=16)])


@pytest.mark.parametrize(("words", "is_varied"), [("TOTAL CASH", True), ("Total CASH", False)])
def test_any_case_never_misprints_labels_that_tell_the_cases_apart(project, words, is_varied):
    lines = [RenderedLines(8, write("words.txt", words), made_up=0, any_case=one) for one in (True, False)]
    assert list(lines[0].texts) == list(lines[1].texts)
    images = [np.hstack([sample["image"] for sample in dataset]) for dataset in lines]
    assert np.array_equal(*images) != is_varied
