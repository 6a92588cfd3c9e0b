"""Scoring the regions that were found and read against the labelled ones, by outline and by text."""

from collections.abc import Sequence
from dataclasses import dataclass

from concern.errors import InputError
from concern.imaging.lines import clean_text
from data.detection.formats.regions import IGNORED_TEXT
from experiment.tasks.detection.scoring import Scores, Transcript, match_transcripts, score_outlines
from structure.detection.measurer import counts_of, rates


@dataclass(frozen=True)
class TextRules:
    """The differences between two texts that do not count.

    Accents are always composed, and a run of spaces is one.
    """

    ignore_case: bool = False
    ignore_spaces: bool = False

    def normalize(self, text: str) -> str:
        """Return the form of a text in which it is compared."""
        text = clean_text(text.casefold() if self.ignore_case else text)
        return text.replace(" ", "") if self.ignore_spaces else text

    def in_words(self) -> dict[str, str]:
        """Return `ignored` or `compared` for each of `case` and `spaces`, to print beside the scores."""
        ignored = {"case": self.ignore_case, "spaces": self.ignore_spaces}
        return {name: "ignored" if is_ignored else "compared" for name, is_ignored in ignored.items()}


def score_transcripts(
    truths: Sequence[Transcript], results: Sequence[Transcript], rules: TextRules | None
) -> Scores:
    """Return the scores of the outlines alone or, with `rules`, end to end.

    They include the number of `images`.
    """
    scores = score_end_to_end(truths, results, rules) if rules else score_outlines(truths, results)
    return {**scores, "images": len(truths)}


def score_end_to_end(truths: Sequence[Transcript], results: Sequence[Transcript], rules: TextRules) -> Scores:
    """Return the precision, recall, F-measure and counts over all images, judging outlines and texts.

    Regions are paired by their outlines. A pair whose texts differ is then both a miss and a false region. A
    truth without text is set aside as `###` is, since nothing says what would be right there.
    """
    without_text = sum(not text.strip() for truth in truths for text in truth.texts)
    ignored = [[text.strip() in ("", IGNORED_TEXT) for text in truth.texts] for truth in truths]
    if without_text and all(map(all, ignored)):
        raise InputError("no truth has a text to compare with; transcribe them, or leave --end-to-end out")
    matchings = match_transcripts(truths, ignored, results)
    counts = counts_of(matchings)
    read_rightly = sum(
        rules.normalize(truth.texts[label_index]) == rules.normalize(result.texts[region_index])
        for matching, truth, result in zip(matchings, truths, results, strict=True)
        for label_index, region_index in matching.matched
    )
    misread = counts["matched"] - read_rightly
    counts |= {"matched": read_rightly, "misread": misread, "truths_without_text": without_text}
    return {**rates(counts), **rules.in_words(), **counts}
