"""Right-to-left scripts. CTC reads an image from the left, but text is stored in the order it is spoken."""

import re
import unicodedata

KINDS = {"R": "r", "AL": "r", "L": "l", "EN": "d", "AN": "d", "NSM": "m", "CS": "s", "ES": "s"}
# Words and numbers keep their order inside a right-to-left stretch. These match the same from either end.
LEFT_TO_RIGHT = re.compile(r"l[^r]*l|d(?:s?d)*")
RIGHT_TO_LEFT = re.compile(r"m*r(?:[^l]*r)?m*")


def reordered(text: str) -> str:
    """From the stored order to that on the page, or back: doing it twice gives the text again."""
    kinds = "".join(KINDS.get(unicodedata.bidirectional(one), " ") for one in text)
    if "r" not in kinds:
        return text
    if kinds.count("r") >= kinds.count("l"):
        stretches = [(0, len(text))]
    else:
        stretches = [found.span() for found in RIGHT_TO_LEFT.finditer(kinds)]
    characters = list(text)
    for start, end in stretches:
        for kept in LEFT_TO_RIGHT.finditer(kinds, start, end):
            characters[kept.start() : kept.end()] = reversed(text[kept.start() : kept.end()])
        characters[start:end] = reversed(characters[start:end])
    return "".join(characters)
