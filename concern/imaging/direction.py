"""Right-to-left scripts. CTC reads an image from the left, but text is stored in the order it is spoken.

Unicode's bidirectional algorithm gives the printed order of a spoken text. It also mirrors brackets, so each
printed character has the shape that the image shows.
"""

import re
import unicodedata
from collections.abc import Sequence

# Each bidirectional class that matters here gets one letter, so that regular expressions can search for it:
# `a` is an Arabic letter, `r` another right-to-left one, `l` a left-to-right one, `n` an Arabic digit, and
# `m` a combining mark.
LETTER_OF_CLASS = {"AL": "a", "R": "r", "L": "l", "AN": "n", "NSM": "m"}
# These invisible characters only steer the order of the others. The first two act as letters of the kinds
# `a` and `r`.
ARABIC_LETTER_MARK, RIGHT_TO_LEFT_MARK = "\u061c", "\u200f"
CONTROLS = re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def kinds_of(text: str) -> str:
    """Return the letter in LETTER_OF_CLASS for each character of `text`, or a space if it has none."""
    return "".join(LETTER_OF_CLASS.get(unicodedata.bidirectional(character), " ") for character in text)


def has_right_to_left(text: str) -> bool:
    """Return whether `text` has a right-to-left letter or an Arabic digit, and so may be reordered."""
    return not text.isascii() and bool(re.search("[arn]", kinds_of(text)))


def without_controls(text: str) -> str:
    """Return `text` without the invisible characters that steer its direction."""
    return CONTROLS.sub("", text)


def runs_right_to_left(spoken: str) -> bool:
    """Return whether a line as a whole runs from the right, given its text in spoken order.

    Unicode goes by the first letter. But a line may start with a foreign name, so a line also runs from the
    right if at least half of its letters do.
    """
    letters = re.sub("[^arl]", "", kinds_of(spoken))
    return bool(letters) and (letters[0] != "l" or 2 * letters.count("l") <= len(letters))


def is_mostly_right_to_left(texts: Sequence[str], default: bool = False) -> bool:
    """Return whether at least half of the texts' letters run from the right, or `default` without any."""
    letters = re.sub("[^arl]", "", kinds_of("".join(texts)))
    return 2 * letters.count("l") <= len(letters) if letters else default


def word_order(words: Sequence[str], from_the_right: bool) -> list[int]:
    """Return the indices that reorder a line's words from printed to spoken order, or back again.

    `from_the_right` is the line's direction. Neighbouring words of the other direction keep their own order,
    and so does a number after a left-to-right word, as in "Nova 15".
    """

    def kind_of(word: str) -> str:
        """Return `r` or `l` for a right-to-left or left-to-right word, `d` for a number, or else a space."""
        if any(map(str.isalpha, word)):
            return "r" if is_mostly_right_to_left([word]) else "l"
        return "d" if any(map(str.isdigit, word)) else " "

    order = list(range(len(words)))
    for stretch in re.finditer("l[^r]*[ld]" if from_the_right else "r[^l]*r", "".join(map(kind_of, words))):
        order[stretch.start() : stretch.end()] = reversed(range(*stretch.span()))
    return order[::-1] if from_the_right else order


def printed_order(spoken: str) -> str:
    """Return the characters of a line as they are printed, from the left.

    The combining marks of a right-to-left letter come to its left.
    """
    if not has_right_to_left(spoken):
        return without_controls(spoken)
    return reverse_matches(reorder(spoken, runs_right_to_left(spoken)), "[ar]m+")


def spoken_order(printed: str) -> str:
    """Return the text that `printed_order` turns into these characters.

    Unicode defines no inverse, and some lines print alike although they are spoken differently. But the
    algorithm undoes itself once each number is preceded by the kind of letter that is spoken before it.
    """
    if not has_right_to_left(printed):
        return printed
    printed = reverse_matches(printed, "m+[ar]")
    kinds = kinds_of(printed)
    letters = re.sub("[^arl]", "", kinds)
    if not letters or (2 * letters.count("l") > len(letters) and "l" in (letters[0], letters[-1])):
        return reorder(printed, from_the_right=False)
    characters = list(printed)
    for gap in re.finditer("[^arm][^ar]*", kinds):
        follows_arabic = kinds.startswith("a", gap.end())
        mark = ARABIC_LETTER_MARK if follows_arabic else RIGHT_TO_LEFT_MARK
        characters[gap.start()] = mark + characters[gap.start()]
    return reorder("".join(characters), from_the_right=True)


def swap_brackets(printed: str) -> str:
    """Return a printed line with each bracket in right-to-left text replaced by its mirror image.

    Some recognisers give such a bracket as it is spoken. This converts their output to the printed one, and
    also back.
    """
    kinds = kinds_of(printed).replace("a", "r")
    if "r" not in kinds:
        return printed
    # The pattern finds what runs from the line's other end: a stretch that has such a letter at both ends.
    from_the_right = kinds.count("r") >= kinds.count("l")
    stretches = re.finditer("l[^r]*l" if from_the_right else "r[^l]*r", kinds)
    opposed = {index for stretch in stretches for index in range(*stretch.span())}
    return "".join(
        mirror_image(character) if (index in opposed) != from_the_right else character
        for index, character in enumerate(printed)
    )


def mirror_image(character: str) -> str:
    """Return the character that right-to-left text shows in place of this one, such as `)` for `(`."""
    return reorder(character, from_the_right=True) if unicodedata.mirrored(character) else character


def reorder(text: str, from_the_right: bool) -> str:
    """Apply Unicode's bidirectional algorithm to a line of this direction, and drop invisible controls."""
    from bidi import get_display  # type: ignore[import-untyped]

    return without_controls(str(get_display(text, base_dir="R" if from_the_right else "L")))


def reverse_matches(text: str, pattern: str) -> str:
    """Return `text` with each stretch reversed whose letters in `kinds_of` match the regular expression."""
    characters = list(text)
    for match in re.finditer(pattern, kinds_of(text)):
        characters[match.start() : match.end()] = reversed(text[match.start() : match.end()])
    return "".join(characters)
