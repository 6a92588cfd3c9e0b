"""Scoring the regions that were found against the true ones: by their outlines, or by their text too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from concern.errors import InputError
from concern.imaging.lines import clean_text
from data.detection.formats.regions import IGNORED_TEXT
from structure.detection.icdar import match_all
from structure.detection.measurer import counts_of, rates

Scores = dict[str, Any]  # numbers, and words that state the rules


class Transcript(NamedTuple):
    """An image's regions, true or found."""

    outlines: Sequence[Any]
    texts: Sequence[str]


@dataclass(frozen=True)
class TextRules:
    """Whatever these say, accents are composed, and a run of spaces is one."""

    ignore_case: bool = False
    ignore_spaces: bool = False

    def spelling(self, text: str) -> str:
        text = clean_text(text.casefold() if self.ignore_case else text)
        return text.replace(" ", "") if self.ignore_spaces else text

    def stated(self) -> dict[str, str]:
        ignored = {"case": self.ignore_case, "spaces": self.ignore_spaces}
        return {name: "ignored" if is_ignored else "compared" for name, is_ignored in ignored.items()}


def score_outlines(truths: Sequence[Transcript], found: Sequence[Transcript]) -> Scores:
    ignored = [[text == IGNORED_TEXT for text in image.texts] for image in truths]
    counts = counts_of(match_all([one.outlines for one in truths], ignored, [one.outlines for one in found]))
    return {**rates(counts), **counts}


def score_end_to_end(truths: Sequence[Transcript], found: Sequence[Transcript], rules: TextRules) -> Scores:
    """Regions are paired by their outlines. A pair with other texts is then a miss and a false region.

    A truth without text is set aside as `###` is, since nothing says what would be right there.
    """
    without_text = sum(not text.strip() for image in truths for text in image.texts)
    ignored = [[text.strip() in ("", IGNORED_TEXT) for text in image.texts] for image in truths]
    if without_text and all(map(all, ignored)):
        raise InputError("no truth has a text to compare with; transcribe them, or leave --end-to-end out")
    matchings = match_all([one.outlines for one in truths], ignored, [one.outlines for one in found])
    counts = counts_of(matchings)
    right = sum(
        rules.spelling(wanted.texts[truth]) == rules.spelling(read.texts[region])
        for matching, wanted, read in zip(matchings, truths, found, strict=True)
        for truth, region in matching.matched
    )
    counts |= {"matched": right, "misread": counts["matched"] - right, "truths_without_text": without_text}
    return {**rates(counts), **rules.stated(), **counts}
