"""Images of lines whose texts lie in files beside them."""

from pathlib import Path

import pytest
from PIL import Image

from concern.errors import InputError
from data.recognition.listed import ListedLines


def read(folder, images, texts, **keys):
    for name in images:
        Image.new("L", (200, 32)).save(folder / name)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return {Path(sample["filename"]).name: sample["text"] for sample in ListedLines(image_dir=folder, **keys)}


def test_a_line_of_ocropus_is_read_once_with_its_true_text(tmp_path):
    images = ["1.bin.png", "1.nrm.png", "2.bin.png", "3.1.png", "4.bin.png"]
    texts = {"1.gt.txt": "one", "2.gt.txt": "two", "2.txt": "tw0", "3.1.gt.txt": "three", "4.bin.txt": "four"}
    expected = {"1.nrm.png": "one", "2.bin.png": "two", "3.1.png": "three", "4.bin.png": "four"}
    assert read(tmp_path, images, texts) == expected


def test_a_text_without_an_image_or_with_two_stops_the_run(tmp_path):
    with pytest.raises(InputError, match=r"b\.gt\.txt: there is no image"):
        read(tmp_path, ["a.png"], {"a.gt.txt": "one", "b.gt.txt": "two", "notes.txt": "scanned in May"})
    assert read(tmp_path, [], {}, skip_unreadable=1) == {"a.png": "one"}
    with pytest.raises(InputError, match=r"a\.jpg and a\.png take the same"):
        read(tmp_path, ["a.jpg"], {}, skip_unreadable=1)
