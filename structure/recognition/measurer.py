"""Error rates of read text."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from concern.imaging.lines import clean_text, frames_needed
from structure.recognition.alphabet import tally


class LineErrors(NamedTuple):
    characters: int
    character_errors: int
    words: int
    word_errors: int
    unknown: str  # the label's characters that are outside the alphabet
    is_too_long: bool


@dataclass(kw_only=True)
class RecognitionMeasurer:
    """Character and word error rates over all lines together, and the share of lines that are exact.

    It also counts the labels' characters outside the alphabet, and the labels too long for their image.

    Args:
        ignore_case: Compare without regard to letter case.
        ignore_spaces: Leave spaces out of `cer` and `exact`. `wer` still splits at them.
    """

    ignore_case: bool = False
    ignore_spaces: bool = False

    main_metric = "cer"

    def validate_measure(self, batch: dict[str, Any], output: Sequence[Any]) -> list[LineErrors]:
        """`output` has a string or a `text` for each line."""
        alphabet, frame_counts = getattr(output, "alphabet", None), getattr(output, "frame_counts", None)
        errors = []
        for index, (label, reading) in enumerate(zip(batch["text"], output, strict=True)):
            truth, guess = self.words_of(label), self.words_of(getattr(reading, "text", reading))
            space = "" if self.ignore_spaces else " "
            errors.append(
                LineErrors(
                    characters=len(space.join(truth)),
                    character_errors=Levenshtein.distance(space.join(truth), space.join(guess)),
                    words=len(truth),
                    word_errors=Levenshtein.distance(truth, guess),
                    unknown="".join(one for one in label if one not in alphabet) if alphabet else "",
                    is_too_long=frames_needed(label) > frame_counts[index] if frame_counts else False,
                )
            )
        return errors

    def words_of(self, text: str) -> list[str]:
        return clean_text(text.casefold() if self.ignore_case else text).split()

    def gather_measure(self, raws: list[list[LineErrors]], logger: logging.Logger) -> dict[str, float]:
        lines = [line for raw in raws for line in raw]
        unknown = Counter(one for line in lines for one in line.unknown)
        if unknown:
            logger.info(f"the labels have characters outside the alphabet: {tally(unknown)}")
        characters, words = sum(line.characters for line in lines), sum(line.words for line in lines)
        return {
            "cer": sum(line.character_errors for line in lines) / max(characters, 1),
            "wer": sum(line.word_errors for line in lines) / max(words, 1),
            "exact": sum(not line.character_errors for line in lines) / len(lines),
            "unknown_characters": unknown.total(),
            "too_long": sum(line.is_too_long for line in lines),
        }

    def sample_errors(self, raw: list[LineErrors]) -> list[int]:
        return [line.character_errors for line in raw]
