"""Scoring detected regions against the ground truth, by their outlines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from data.detection.formats.regions import IGNORED_TEXT
from structure.detection.icdar import match_all
from structure.detection.measurer import count_matches, scores_from_counts

Scores = dict[str, Any]  # The values are numbers, or words that say how texts were compared.


class Transcript(NamedTuple):
    """The outlines and the texts of one image's regions, either ground truth or detections."""

    outlines: Sequence[Any]
    texts: Sequence[str]


def match_transcripts(
    truths: Sequence[Transcript], ignored: Sequence[Sequence[bool]], results: Sequence[Transcript]
) -> Any:
    """Match each image's detections (`results`) to its ground truth, and return one matching per image.

    `ignored` marks the ground-truth regions that are not scored.
    """
    return match_all([truth.outlines for truth in truths], ignored, [result.outlines for result in results])


def score_outlines(truths: Sequence[Transcript], results: Sequence[Transcript]) -> Scores:
    """Return the detection precision, recall, F-measure and counts over all images, ignoring the texts."""
    ignored = [[text == IGNORED_TEXT for text in truth.texts] for truth in truths]
    counts = count_matches(match_transcripts(truths, ignored, results))
    return {**scores_from_counts(counts), **counts}
