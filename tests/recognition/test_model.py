"""The recogniser, its decoding and its scores."""

import logging
import math
from itertools import groupby, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from concern.errors import InputError
from concern.imaging.direction import printed_order, spoken_order
from concern.imaging.lines import MAX_LINE_WIDTH, prepare_line
from data.recognition.dataset import CollateLines
from experiment.tasks.recognition.paddle import read_dictionary
from structure.recognition.alphabet import read_alphabet
from structure.recognition.decoding import decode
from structure.recognition.measurer import RecognitionMeasurer
from structure.recognition.model import CTCRecognizer, ctc_loss


def test_a_line_reads_the_same_alone_and_beside_a_wider_one():
    torch.manual_seed(0)
    model, rng = CTCRecognizer(), np.random.default_rng(0)
    samples = [
        {"image": rng.integers(256, size=(40, width, 3), dtype=np.uint8), "text": "a", "filename": ""}
        for width in (1, 77, 300)
    ]
    batch = CollateLines(32, {"a": 1, "b": 1})(samples)
    model(batch)  # gives it an alphabet, and BatchNorm statistics by which padding is not zero
    together = model.eval()(batch, training=False)
    for sample, frames, count in zip(samples, together["log_probabilities"], together["frames"], strict=True):
        alone = model.read(torch.from_numpy(prepare_line(sample["image"], 32))[None, None])[0]
        torch.testing.assert_close(frames[:count], alone, atol=1e-4, rtol=0)


def test_the_losses_of_lines_weighted_by_their_counts_give_that_of_their_batch():
    model, rng, collate = CTCRecognizer(), np.random.default_rng(0), CollateLines(32, {"a": 1, "b": 1})
    samples = [
        {"image": rng.integers(256, size=(32, 64, 3), dtype=np.uint8), "text": text, "filename": ""}
        for text in ("a", "abab", "bé")
    ]
    whole_loss = model.eval()(collate(samples))[0]
    parts = [collate(samples[:1]), collate(samples[1:])]
    assert [model.loss_count(part) for part in parts] == [1, 4]
    torch.testing.assert_close((model(parts[0])[0] + 4 * model(parts[1])[0]) / 5, whole_loss)


@given(st.integers(1, 200), st.integers(1, 3000), st.integers(0, 255))
def test_any_crop_is_prepared_and_blank_paper_is_zero(height, width, tone):
    line = prepare_line(np.full((height, width, 3), tone, np.uint8), 32)
    assert line.shape[0] == 32 and 8 <= line.shape[1] <= MAX_LINE_WIDTH and line.shape[1] % 4 == 0
    assert not line.any()


def test_the_loss_sums_every_path_that_spells_the_label_and_leaves_out_lines_that_have_none():
    frames = torch.randn(3, 4, 3, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    spelling = [
        path for path in product(range(3), repeat=4) if [one for one, _ in groupby(path) if one] == [2, 2]
    ]
    chance = sum(frames[1, range(4), path].sum().exp() for path in spelling)
    loss, left_out = ctc_loss(frames, [4, 4, 4], ["aaa", "bb", "é"], "ab")
    assert (loss.item(), left_out) == pytest.approx((-math.log(chance) / 2, 2 / 3))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_decoding_joins_repeats_and_drops_blanks(path):
    frames = np.log(np.eye(4)[path] * 0.6 + 0.1)
    text = "".join("a中😀"[one - 1] for one, _ in groupby(path) if one)
    assert decode(frames, "a中😀") == (text, pytest.approx(0.7 if text else 0))


@pytest.mark.parametrize(
    ("stored", "from_the_left"),
    [
        ("total 12.50", "total 12.50"),
        ("אבג דה", "הד גבא"),
        ("אבג 12.50 דה", "הד 12.50 גבא"),
        ("see אבג again", "see גבא again"),
        ("אבגדה ok וז", "זו ok הדגבא"),
        ("אבגדה Nova 15 וז", "זו Nova 15 הדגבא"),
        ("אב iPhone Pro גד", "דג iPhone Pro בא"),
        ("Nova אבגדה 25%", "25% הדגבא Nova"),
        ("אב (גד) ה", "ה (דג) בא"),
        ("אבג (ok).", ".(ok) גבא"),
        ("א\u05b8ב", "ב\u05b8א"),
        ("رقم AB-1234 هو", "وه AB-1234 مقر"),
        ("رقم 10-20", "20-10 مقر"),
        ("10-20 رقم", "مقر 10-20"),
        ("رقم 25% هو A1 في 3-4", "4-3 يف A1 وه %25 مقر"),
        ("١٢ ٣٤", "٣٤ ١٢"),
    ],
)
def test_right_to_left_text_is_learnt_in_the_order_on_the_page(stored, from_the_left):
    assert printed_order(stored) == from_the_left
    alphabet = sorted(set(from_the_left))
    path = [one for character in from_the_left for one in (1 + alphabet.index(character), 0)]
    frames = np.log(np.eye(1 + len(alphabet))[path] + 1e-9)
    assert decode(frames, alphabet).text == stored
    loss, _ = ctc_loss(torch.from_numpy(frames)[None], [len(path)], [stored], "".join(alphabet))
    assert loss < 1e-3


def test_invisible_direction_marks_order_a_label_but_are_neither_learnt_nor_scored():
    label = "אב \u202a+1 23\u202c\u200f"
    assert printed_order(label) == "+1 23 בא"
    (errors,) = RecognitionMeasurer().validate_measure({"text": [label]}, ["אב +1 23"])
    assert (errors.characters, errors.character_errors) == (8, 0)


WORDS = ["אב", "א\u05b8ב", "عر", "عر،"]
INSERTS = ["", "ab", "a1", "ab 12", "a-12", "12", "1.2", "1-2", "2%", "٣٤", "(ab)", "(12)", "(אב)", "-"]


@given(
    st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(INSERTS)), min_size=1, max_size=4),
    st.sampled_from(INSERTS),
)
def test_the_order_on_the_page_gives_the_stored_one_back(pairs, start):
    text = " ".join(filter(None, [start, *(word for pair in pairs for word in pair)]))
    assert spoken_order(printed_order(text)) == text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3 / 13, 3 / 4, 1 / 3)),
        ({"ignore_case": True}, (2 / 13, 3 / 4, 1 / 3)),
        ({"ignore_case": True, "ignore_spaces": True}, (1 / 12, 3 / 4, 2 / 3)),
    ],
)
def test_error_rates_are_over_all_lines_together(options, expected):
    measurer = RecognitionMeasurer(**options)
    raws = [
        measurer.validate_measure({"text": ["Cash 10", "café"]}, ["cash10", " cafe\u0301"]),
        measurer.validate_measure({"text": ["RM"]}, ["RN"]),
    ]
    scores = measurer.gather_measure(raws, logging.getLogger())
    assert (scores["cer"], scores["wer"], scores["exact"]) == pytest.approx(expected)


@pytest.mark.parametrize("content", ["é中a", "\ufeffa\r\ne\u0301\r\n\r\n中\r\n", "a é\t中 a"])
def test_an_alphabet_is_its_characters_however_they_are_laid_out(tmp_path, content):
    (tmp_path / "alphabet.txt").write_bytes(content.encode())
    assert read_alphabet(tmp_path / "alphabet.txt") == " aé中"


@pytest.mark.parametrize(
    ("content", "message"),
    [("é".encode("cp1252"), "UTF-8"), ("ab".encode("utf-16-le"), "UTF-8"), (b"\n", "is empty")],
)
def test_an_alphabet_that_would_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "alphabet.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_alphabet(tmp_path / "alphabet.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding_of_an_alphabet_or_a_dictionary(tmp_path, encoding):
    (tmp_path / "alphabet.txt").write_bytes("\ufeffЖ\r\na".encode(encoding))
    assert read_alphabet(tmp_path / "alphabet.txt") == " aЖ"
    assert read_dictionary(tmp_path / "alphabet.txt") == "Ж\na"
