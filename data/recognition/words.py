"""Choosing the texts of synthetic lines, from running text or from a list of words."""

import logging
import unicodedata
from collections.abc import Iterator

import numpy as np

from concern.errors import InputError
from data.recognition.typeface import Typeface, needs_no_shaping, require_shaping

log = logging.getLogger("labrig")

MAX_WORDS = 5
MAX_CHARACTERS = 40
MAX_PASSAGE_WEIGHT = 10**6  # A passage's sampling weight is its number of characters, up to this.
MIN_SINGLE_WORD_FRACTION = 0.8  # A list of words may have some entries such as "New York".
# These scripts are written without spaces. Unicode's names for their characters start with these words.
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class WordSource:
    """Samples a few words at a time from passages of text, with a font that can render them.

    Args:
        passages: The rows of the text.
        typefaces: The fonts to choose from.
        joins_words: Whether a line joins random passages, as it must if each is a single word.
    """

    def __init__(self, passages: list[str], typefaces: list[Typeface], joins_words: bool) -> None:
        """Keep the parts of the passages that some font can render, and warn of the words that none can.

        Raise an InputError if nothing can be rendered.
        """
        self.joins_words = joins_words
        characters = "".join(sorted(set().union(*passages)))
        require_shaping(characters)
        self.alphabets = [{" ", *filter(typeface.has_character, characters)} for typeface in typefaces]
        # For each font, random replacement characters are chosen from these.
        self.replacements = [
            sorted(filter(needs_no_shaping, alphabet - {" "})) for alphabet in self.alphabets
        ]
        parts = [part for passage in passages if passage for part in self.split_by_font(passage)]
        self.passages = [part for part in parts if self.typefaces_for(part)]
        missing_characters = "".join(sorted(set(characters).difference(*self.alphabets)))
        advice = f"no one font has all their characters, such as {missing_characters[:20]!r}; add to `fonts`"
        if not self.passages:
            raise InputError(f"no line can be rendered: {advice}" if characters else "the text has no words")
        if unprintable_count := len(parts) - len(self.passages):
            log.warning(f"{unprintable_count} words of the text are not rendered: {advice}")
        # A passage is sampled in proportion to its length.
        self.passage_ends = np.cumsum([min(len(passage), MAX_PASSAGE_WEIGHT) for passage in self.passages])

    def typefaces_for(self, text: str) -> list[int]:
        """Return the indices of the fonts that have every character of `text`."""
        return [index for index, alphabet in enumerate(self.alphabets) if alphabet.issuperset(text)]

    def split_by_font(self, passage: str) -> Iterator[str]:
        """Yield a passage in the longest parts that one font has, and between them each word that none has.

        In a script without spaces, each character counts as a word.
        """
        if self.typefaces_for(passage):
            yield passage
            return
        separator = "" if " " not in passage and is_unspaced(passage) else " "
        words: list[str] = []
        shared_typefaces: set[int] = set()
        for word in passage.split() if separator else passage:
            word_typefaces = set(self.typefaces_for(word))
            shared_typefaces &= word_typefaces
            if not shared_typefaces:
                if words:
                    yield separator.join(words)
                words, shared_typefaces = [], word_typefaces
            words.append(word)
        yield separator.join(words)

    def sample_line(self, made_up: float, rng: np.random.Generator) -> tuple[str, int]:
        """Return a few words, and the index of a font that has them.

        Each character other than a space is replaced by a random one with probability `made_up`.
        """
        text = self.sample_words(rng)
        if self.joins_words:
            for _ in range(rng.integers(MAX_WORDS)):
                longer_text = f"{text} {self.sample_words(rng)}"
                if len(longer_text) <= MAX_CHARACTERS and self.typefaces_for(longer_text):
                    text = longer_text
        typeface_index = int(rng.choice(self.typefaces_for(text)))
        if all(map(needs_no_shaping, text)):
            replacements = self.replacements[typeface_index]
            characters = list(text)
            for index, draw in enumerate(rng.random(len(text))):
                if text[index] != " " and draw < made_up:
                    characters[index] = replacements[rng.integers(len(replacements))]
            text = "".join(characters)
        return text, typeface_index

    def sample_words(self, rng: np.random.Generator) -> str:
        """Return a few consecutive words from a random position in a random passage."""
        passage_index = np.searchsorted(self.passage_ends, rng.integers(self.passage_ends[-1]), side="right")
        passage = self.passages[passage_index]
        position = int(rng.integers(len(passage)))
        # The line starts with the word at that position, or anywhere in a script that has no spaces.
        earliest_start = max(position - MAX_CHARACTERS, 0)
        start = max(passage.rfind(" ", earliest_start, position) + 1, earliest_start)
        words = passage[start : start + MAX_CHARACTERS].split()
        return " ".join(words[: rng.integers(1, MAX_WORDS + 1)])


def is_word_list(rows: list[str]) -> bool:
    """Return whether a text has several rows, and nearly all are one word of a script that has spaces."""
    split_rows = [words for words in map(str.split, rows) if words]
    single_word_count = sum(len(words) == 1 and not is_unspaced(words[0]) for words in split_rows)
    return len(split_rows) > 1 and single_word_count >= MIN_SINGLE_WORD_FRACTION * len(split_rows)


def is_unspaced(text: str) -> bool:
    """Return whether `text` has a character of a script that is written without spaces, such as Chinese."""
    if text.isascii():
        return False
    return any(unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS) for character in text)
