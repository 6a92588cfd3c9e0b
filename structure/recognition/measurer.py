"""The character and word error rates of a text recogniser."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from rapidfuzz.distance import Levenshtein

from concern.imaging.direction import printed_order, without_controls
from concern.imaging.lines import clean_text, frames_needed
from structure.recognition.alphabet import describe_counts


class LineErrors(NamedTuple):
    """One line's label length, and the edit distance to the prediction, in characters and in words."""

    characters: int
    character_errors: int
    words: int
    word_errors: int
    unknown: str  # These are the label's characters that are outside the alphabet.
    is_too_long: bool  # The label needs more CTC time steps than the model outputs for its image.


@dataclass(kw_only=True)
class RecognitionMeasurer:
    """Score recognised lines by character and word error rate, and by the fraction that match exactly.

    The rates are taken over all lines together. It also counts the labels' characters outside the alphabet,
    and the labels too long for their image.

    Args:
        ignore_case: Compare without regard to letter case.
        ignore_spaces: Leave spaces out of `cer` and `exact`. `wer` still splits at them.
    """

    ignore_case: bool = False
    ignore_spaces: bool = False

    main_metric = "cer"
    higher_is_better: ClassVar = {
        "cer": False,
        "wer": False,
        "exact": True,
        "unknown_characters": False,
        "too_long": False,
    }

    def validate_measure(self, batch: dict[str, Any], output: Sequence[Any]) -> list[LineErrors]:
        """Return the errors of each line. `output` has a string, or an object with a `text`, for each.

        Unknown characters are counted only if `output` has an `alphabet`, and labels that are too long only
        if it has `frame_counts`. CTCRepresenter's output has both.
        """
        alphabet = getattr(output, "alphabet", None)
        frame_counts = getattr(output, "frame_counts", None)
        space = "" if self.ignore_spaces else " "
        errors = []
        for index, (label, reading) in enumerate(zip(batch["text"], output, strict=True)):
            true_words = self.words_of(label)
            read_words = self.words_of(getattr(reading, "text", reading))
            target = printed_order(label)
            unknown = [character for character in target if character not in alphabet] if alphabet else []
            errors.append(
                LineErrors(
                    characters=len(space.join(true_words)),
                    character_errors=Levenshtein.distance(space.join(true_words), space.join(read_words)),
                    words=len(true_words),
                    word_errors=Levenshtein.distance(true_words, read_words),
                    unknown="".join(unknown),
                    is_too_long=frames_needed(target) > frame_counts[index] if frame_counts else False,
                )
            )
        return errors

    def words_of(self, text: str) -> list[str]:
        """Return the words of `text`, normalised for comparison, and case-folded if `ignore_case` is set."""
        return clean_text(without_controls(text.casefold() if self.ignore_case else text)).split()

    def gather_measure(self, raws: list[list[LineErrors]], logger: logging.Logger) -> dict[str, float]:
        """Return the scores over all lines, and log any characters that the alphabet lacks."""
        lines = [line for raw in raws for line in raw]
        unknown = Counter(character for line in lines for character in line.unknown)
        if unknown:
            logger.info(f"the labels have characters outside the alphabet: {describe_counts(unknown)}")
        characters = sum(line.characters for line in lines)
        words = sum(line.words for line in lines)
        return {
            "cer": sum(line.character_errors for line in lines) / max(characters, 1),
            "wer": sum(line.word_errors for line in lines) / max(words, 1),
            "exact": sum(not line.character_errors for line in lines) / len(lines),
            "unknown_characters": unknown.total(),
            "too_long": sum(line.is_too_long for line in lines),
        }

    def sample_errors(self, raw: list[LineErrors]) -> list[int]:
        """Return the number of wrong characters in each line."""
        return [line.character_errors for line in raw]
