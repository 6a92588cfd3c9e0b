"""Right-to-left scripts. CTC reads an image from the left, but text is stored in the order it is spoken."""

import re
import unicodedata

# Each bidirectional class of Unicode gets one letter, so that regular expressions can find stretches of text:
# `r` is right-to-left, `l` is left-to-right, `d` is a digit, `m` is a mark, and `s` separates digits.
LETTER_OF_CLASS = {"R": "r", "AL": "r", "L": "l", "EN": "d", "AN": "d", "NSM": "m", "CS": "s", "ES": "s"}
# Both patterns match the same characters whichever end a string is read from.
LEFT_TO_RIGHT = re.compile(r"l[^r]*l|d(?:s?d)*")
RIGHT_TO_LEFT = re.compile(r"m*r(?:[^l]*r)?m*")


def reverse_right_to_left(text: str) -> str:
    """Return `text` with its right-to-left stretches reversed, or all of it if it is mostly right-to-left.

    This converts the logical order of Arabic or Hebrew into the visual order from the left, in which CTC
    reads an image. Applying it again restores the logical order. Numbers and left-to-right words inside a
    reversed stretch keep their order.
    """
    kinds = "".join(LETTER_OF_CLASS.get(unicodedata.bidirectional(character), " ") for character in text)
    if "r" not in kinds:
        return text
    if kinds.count("r") >= kinds.count("l"):
        stretches = [(0, len(text))]
    else:
        stretches = [match.span() for match in RIGHT_TO_LEFT.finditer(kinds)]
    characters = list(text)
    for start, end in stretches:
        # These parts are reversed twice, and so keep their order.
        for match in LEFT_TO_RIGHT.finditer(kinds, start, end):
            characters[match.start() : match.end()] = reversed(text[match.start() : match.end()])
        characters[start:end] = reversed(characters[start:end])
    return "".join(characters)
