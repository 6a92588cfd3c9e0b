"""A training line shows its label, and has what the lines of a page have."""

import logging

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from fontTools.ttLib.tables._g_l_y_f import Glyph

from concern.errors import InputError
from concern.imaging.direction import printed_order
from data.recognition.cropped import CroppedLines
from data.recognition.rendered import RenderedLines
from data.recognition.typeface import Typeface, draw_glyph
from data.recognition.words import is_word_list
from tests.recognition.test_data import DEJAVU
from tests.support import write


def rendered_texts(folder, text, **keys):
    return list(RenderedLines(80, write(folder / "text.txt", text), made_up=0, **keys).texts)


def test_a_list_of_words_gives_lines_of_several_in_any_order(tmp_path, caplog):
    caplog.set_level(logging.INFO, "labrig")
    texts = rendered_texts(tmp_path, "ash\nelm\n\noak\n")
    assert {len(text.split()) for text in texts} == {1, 2, 3, 4, 5}
    assert any("oak ash" in text for text in texts) and "`join_words: true`" in caplog.text
    assert set(rendered_texts(tmp_path, "ash\nelm\noak", join_words=False)) == {"ash", "elm", "oak"}
    assert is_word_list(["ash", "elm", "fir", "oak", "red pine"])
    assert not is_word_list(["今天下雨", "明天晴"]) and not is_word_list(["an ash", "elm"])


def test_a_character_without_ink_is_missing_and_costs_only_its_word(tmp_path):
    font = TTFont(DEJAVU.with_name("DejaVuSerif.ttf"))
    font["glyf"]["x"] = Glyph()
    for table in font["cmap"].tables:
        table.cmap.pop(ord(" "), None)
    font.save(file := tmp_path / "holes.ttf")
    texts = rendered_texts(tmp_path, "an old box of soft\u00adwood nails", fonts=[file])
    assert set(texts) == {"an", "old", "an old", "of", "nails"}
    assert not draw_glyph(Typeface(file), " ").any()
    assert all(map(Typeface(DEJAVU).has_character, "\u0301\u05b8\u200c._"))


@pytest.mark.parametrize("text", ["I םםם", "ם III", "III ם", "ם (I", "\u0661\u0661 \u0660"])
def test_a_line_of_mixed_direction_is_drawn_in_the_order_of_its_target(text):
    def ink_of_each_character(ink):
        is_blank = ink.max(axis=0) < 128
        pieces = np.split(ink >= 128, np.flatnonzero(np.diff(is_blank)) + 1, axis=1)
        return [np.flatnonzero(piece.any(axis=1)).size for piece in pieces if piece.any()]

    typeface = Typeface(DEJAVU, 40)
    expected = np.hstack([draw_glyph(typeface, character) for character in printed_order(text)])
    assert ink_of_each_character(typeface.draw_text(text)) == ink_of_each_character(expected)


def turns_of_crops(boxes, **keys):
    """Each box is a text, its quarter turns, and its first corner, of which 0 is the text's top left."""
    image, lines = np.zeros((400, 200 * len(boxes), 3), np.uint8), []
    for index, (text, turns, first) in enumerate(boxes):
        line = np.zeros((20, 16 * len(text), 3), np.uint8)
        line[:10, :8] = 255
        height, width = np.rot90(line, turns).shape[:2]
        left = 200 * index
        image[:height, left : left + width] = np.rot90(line, turns)
        corners = [(left, 0), (left + width, 0), (left + width, height), (left, height)]
        lines.append({"poly": np.roll(corners, turns - first, axis=0), "text": text})
    crops = [sample["image"] for sample in CroppedLines([{"image": image, "lines": lines}], **keys)]
    return [
        int(np.argmax([crop[1, 1, 0], crop[-2, 1, 0], crop[-2, -2, 0], crop[1, -2, 0]])) for crop in crops
    ]


def test_a_crop_is_turned_by_its_own_corners():
    boxes = [("a long line", 1, 0), ("42", 0, 0), ("STOP", 0, 0), ("upside down", 2, 0), ("No", 3, 0)]
    assert turns_of_crops(boxes) == [0] * 5
    assert turns_of_crops(boxes, corners="any") == [0, 0, 0, 2, 3]


def test_boxes_that_start_anywhere_are_cut_out_upright(caplog):
    caplog.set_level(logging.INFO, "labrig")
    boxes = [("a long line", 0, 2), ("a long line", 0, 2), ("STOP", 0, 0), ("EXIT", 0, 1), ("42", 0, 3)]
    assert turns_of_crops(boxes) == [0] * 5
    assert "`corners: any`" in caplog.text
    assert turns_of_crops(boxes, corners="from_top_left") == [2, 2, 0, 0, 3]


@pytest.mark.parametrize(("sideways", "turns"), [("down", 3), ("up", 1)])
def test_a_tall_box_whose_corners_show_no_direction_is_turned_as_declared(sideways, turns, caplog):
    boxes = [("a long line", turns, turns), ("STOP", 0, 0), ("1", 0, 0), ("its own way", -turns % 4, 0)]
    with pytest.raises(InputError, match=r"1 of 4 regions are tall, such as .*region 1.*`sideways: down`"):
        turns_of_crops(boxes)
    assert turns_of_crops(boxes, sideways=sideways) == [0] * 4
    assert turns_of_crops(boxes, sideways=sideways, jitter=0.001) == [0] * 4
    assert turns_of_crops(boxes, sideways="unturned") == [turns, 0, 0, 0]
    assert turns_of_crops(boxes[:2] + [boxes[1]] * 8) == [turns] + [0] * 9
    assert "1 of 10 regions are tall" in caplog.text


def test_the_name_of_a_class_is_not_learnt_as_a_transcription():
    with pytest.raises(InputError, match=r"every region .* has the text 'Text'; .*`text_field`"):
        turns_of_crops([("Text", 0, 0)] * 2)
