"""Scoring the regions that a detector found against the labelled ones, by their outlines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from data.detection.formats.regions import IGNORED_TEXT
from structure.detection.icdar import match_all
from structure.detection.measurer import counts_of, rates

Scores = dict[str, Any]  # The values are numbers, and words that state the rules.


class Transcript(NamedTuple):
    """The outlines and the texts of one image's regions, labelled or found."""

    outlines: Sequence[Any]
    texts: Sequence[str]


def match_transcripts(
    truths: Sequence[Transcript], ignored: Sequence[Sequence[bool]], results: Sequence[Transcript]
) -> Any:
    """Pair each image's found regions with its labels. `ignored` marks the labels that do not count."""
    return match_all([truth.outlines for truth in truths], ignored, [result.outlines for result in results])


def score_outlines(truths: Sequence[Transcript], results: Sequence[Transcript]) -> Scores:
    """Return the precision, recall, F-measure and counts over all images, whatever the regions' texts."""
    ignored = [[text == IGNORED_TEXT for text in truth.texts] for truth in truths]
    counts = counts_of(match_transcripts(truths, ignored, results))
    return {**rates(counts), **counts}
