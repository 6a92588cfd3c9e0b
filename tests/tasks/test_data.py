import gzip
import logging
import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from concern.errors import InputError
from data.classification.folders import ClassFolders
from data.classification.idx import IdxImages, read_idx
from data.processes.geometry import JitterGeometry, ResizeToFill
from data.text.windows import TextWindows
from structure.classification.measurer import ClassifierMeasurer
from structure.density.densities import GaussianRing, SineRidge
from structure.density.measurers import ModeMeasurer, SampleSizeMeasurer
from structure.language.model import ByteTransformer

LOG = logging.getLogger("test")


def idx_bytes(values):
    return (
        bytes([0, 0, 8, values.ndim])
        + np.array(values.shape, ">u4").tobytes()
        + values.astype("u1").tobytes()
    )


def write_idx(name, values):
    Path(name).write_bytes(gzip.compress(idx_bytes(values)))
    return Path(name)


def test_idx_files_are_read_packed_or_not_whatever_their_name(tmp_path):
    values = np.arange(24).reshape(2, 3, 4)
    (tmp_path / "plain.gz").write_bytes(idx_bytes(values))
    assert np.array_equal(read_idx(tmp_path / "plain.gz"), values)
    assert np.array_equal(read_idx(write_idx(tmp_path / "packed", values)), values)


@given(st.data())
def test_a_damaged_idx_file_is_read_or_refused_by_name(tmp_path, data):
    content = bytearray(
        data.draw(st.sampled_from([bytes, gzip.compress]))(idx_bytes(np.arange(24).reshape(2, 3, 4)))
    )
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    length = data.draw(st.just(len(content)) | st.integers(0, len(content)))
    (file := tmp_path / "damaged").write_bytes(content[:length])
    try:
        values = read_idx(file)
    except InputError as error:
        assert str(file) in str(error)
    else:
        stored = file.read_bytes()
        stored = gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
        assert values.tobytes() == stored[4 + 4 * values.ndim :]


def test_idx_files_that_do_not_belong_together(tmp_path):
    images, labels = write_idx(tmp_path / "i", np.zeros((3, 4, 4))), write_idx(tmp_path / "l", np.arange(3))
    assert IdxImages(images, labels)[2]["label"] == 2
    with pytest.raises(InputError, match="swapped"):
        IdxImages(labels, images)
    with pytest.raises(InputError, match="each of the 3 images"):
        IdxImages(images, write_idx(tmp_path / "short", np.arange(2)))
    with pytest.raises(InputError, match="give `classes` a name for each"):
        IdxImages(images, labels, classes=["a", "b"])


def test_class_folders_report_every_problem_and_pass_over_clutter(tmp_path):
    for name in ("cat/a.PNG", "dog/b.jpg", "dog/c.jpg", ".ipynb_checkpoints/d.png", "__MACOSX/e.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / name), np.zeros((4, 4), np.uint8))
    dataset = ClassFolders(tmp_path)
    assert (dataset.classes, dataset.labels.tolist()) == (("cat", "dog"), [0, 1, 1])
    assert dataset.balanced.tolist() == [1, 0.5, 0.5]
    assert ClassFolders(tmp_path, classes=["dog", "emu", "cat"]).labels.tolist() == [2, 0, 0]
    (tmp_path / "cat/broken.jpg").write_text("no image")
    assert len(ClassFolders(tmp_path, skip_unreadable=1)) == 3
    with pytest.raises(InputError, match=r"(?s)did you mean `Dog`.*broken\.jpg"):
        ClassFolders(tmp_path, classes=["cat", "Dog"])


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40), st.integers(1, 40))
def test_any_image_fills_any_size(height, width, rows, columns):
    image = ResizeToFill((columns, rows))({"image": np.full((height, width, 3), 7, np.uint8)})["image"]
    assert image.shape == (rows, columns, 3) and (image == 7).all()


def test_a_certain_mirror_is_exact():
    image = np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype=np.uint8)
    mirrored = JitterGeometry(mirror=1)({"image": image, "rng": np.random.default_rng(0)})["image"]
    assert np.array_equal(mirrored, image[:, ::-1])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=2), st.integers(1, 9))
def test_every_byte_is_a_target_once_however_the_text_was_saved(tmp_path, text, length):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")):
        (file := tmp_path / "text").write_text(text, encoding, newline=newline)
        windows = TextWindows(file, length, encoding=encoding.removesuffix("-sig"))
        targets = torch.cat([window["targets"] for window in windows])
        assert bytes(targets[targets >= 0].tolist()) == text.encode()[1:]


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_another_encoding_names_the_option(tmp_path, encoding):
    (file := tmp_path / "text").write_text("cafe" if "16" in encoding else "café", encoding)
    with pytest.raises(InputError, match="`encoding`"):
        TextWindows(file)


def test_the_transformer_cannot_see_ahead():
    model, tokens = ByteTransformer(width=16), torch.arange(20)[None]
    changed = tokens.clone()
    changed[0, 10] = 99
    before, after = (model({"tokens": one}, training=False)[0] for one in (tokens, changed))
    assert torch.equal(before[:10], after[:10]) and not torch.isclose(before[10:], after[10:]).all(1).any()


def test_scores_by_class():
    measurer, guesses = ClassifierMeasurer(), torch.eye(3)[[0, 0, 1, 1, 2]]
    raw = measurer.validate_measure((None, torch.tensor([0, 0, 0, 1, 1])), guesses)
    scores = measurer.gather_measure([raw], LOG)
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx((0.6, (0.8 + 0.5) / 2))
    assert measurer.breakdown([raw])["0"] == pytest.approx(
        {"precision": 1, "recall": 2 / 3, "f1": 0.8, "samples": 3}
    )
    assert np.flatnonzero(measurer.sample_errors(raw)).tolist() == [2, 4]


@pytest.mark.parametrize("density", [SineRidge(), GaussianRing()])
def test_densities_are_normalised(density):
    axis = torch.arange(-8, 8, 0.02)
    assert density.log_prob(torch.cartesian_prod(axis, axis)).exp().sum() * 0.02**2 == pytest.approx(
        1, abs=1e-3
    )


def test_the_sample_size_and_the_modes_of_known_draws():
    halves = SampleSizeMeasurer().gather_measure([torch.tensor([0.0, 0.0, -99, -99])], LOG)
    assert (halves["ess"], halves["log_mass"]) == pytest.approx((0.5, math.log(0.5)))
    measurer = ModeMeasurer(ring := GaussianRing())
    points = torch.cat([ring.centres("cpu")[:3].repeat(2, 1), torch.zeros(2, 2)])
    scores = measurer.gather_measure([measurer.validate_measure(8, {"points": points})], LOG)
    assert {name: float(one) for name, one in scores.items()} == {"coverage": 3 / 8, "modes": 3, "near": 0.75}


def test_images_in_the_subfolders_of_a_class_are_not_lost(tmp_path):
    for name in ("cat/a.png", "cat/may/1/b.png", "cat/.cache/c.png", "dog/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / name), np.zeros((4, 4), np.uint8))
    with pytest.raises(InputError, match=r"b\.png; set `subfolders`"):
        ClassFolders(tmp_path)
    dataset = ClassFolders(tmp_path, subfolders=True)
    assert [sample["label"] for sample in dataset] == [0, 0, 1]
    assert len(ClassFolders(tmp_path, subfolders=False)) == 2


def test_a_class_has_every_image_that_pillow_reads_and_any_other_is_unreadable(tmp_path):
    (tmp_path / "red").mkdir()
    suffixes = {".gif", ".tga", ".ppm", ".jp2", ".avif"} & Image.registered_extensions().keys()
    for suffix in suffixes:
        Image.new("RGB", (8, 6), "red").save(tmp_path / f"red/a{suffix}")
    (tmp_path / "red/b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"`skip_unreadable`\s+.*b\.heic .* save it as JPEG"):
        ClassFolders(tmp_path)
    dataset = ClassFolders(tmp_path, skip_unreadable=1)
    assert len(dataset) == len(suffixes)
    for index in range(len(dataset)):
        assert dataset[index]["image"][5, 7].tolist() == pytest.approx([0, 0, 255], abs=3)
