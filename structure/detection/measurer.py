"""The precision, recall and F-measure of a text detector, and the likely cause if they are near zero."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from concern.errors import InputError
from structure.detection.icdar import Matching, best_overlap, match, match_all
from structure.detection.representer import Detections

NEAR_ZERO = 0.05
BREAKDOWN_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass
class ImageResult:
    """How the regions found in one image match its labels, and the data to match them at other thresholds.

    `candidates` also includes the regions that scored below `box_thresh`, and `scores` has a score for each
    candidate.
    """

    matching: Matching
    truths: list[np.ndarray]
    ignored: np.ndarray
    candidates: list[np.ndarray]
    scores: list[float]
    box_thresh: float | None  # This is None if the representer does not give it.
    newly_ignored: int  # MakeSegDetectionData marked this many labels as ignored.

    def matching_at(self, box_thresh: float) -> Matching:
        """Match the labels again, with only the candidate regions that score at least `box_thresh`."""
        pairs = zip(self.candidates, self.scores, strict=True)
        return match(self.truths, self.ignored, [region for region, score in pairs if score >= box_thresh])


def require_polygons(batch: dict[str, Any]) -> None:
    """Raise InputError if a batch lacks the labelled regions that scoring needs."""
    if "polygons" not in batch:
        raise InputError("scoring needs `polygons` in the batch; add MakeICDARData to the `processes`")


def match_batch(batch: dict[str, Any], output: Any) -> list[Matching]:
    """Return how the representer's regions match the labelled ones, for each image of a batch."""
    require_polygons(batch)
    if not isinstance(output, tuple | list):
        raise InputError("scoring needs regions, not maps; add `representer: SegDetectorRepresenter`")
    regions_by_image = output[0]  # The representer's output is (regions, scores).
    return match_all(batch["polygons"], batch["ignore_tags"], regions_by_image)


def count_matches(matchings: Iterable[Matching]) -> dict[str, int]:
    """Return the numbers of `matched` pairs, `detections`, `truths` and `invalid` polygons in all images."""
    counts = dict.fromkeys(("matched", "detections", "truths", "invalid"), 0)
    for image in matchings:
        counts["matched"] += len(image.matched)
        counts["detections"] += len(image.matched) + len(image.false_positives)
        counts["truths"] += len(image.matched) + len(image.missed)
        counts["invalid"] += image.invalid
    return counts


def scores_from_counts(counts: dict[str, int]) -> dict[str, float]:
    """Return `precision`, `recall` and `fmeasure` from the counts `matched`, `detections` and `truths`."""
    matched, detections, truths = counts["matched"], counts["detections"], counts["truths"]
    return {
        "precision": matched / max(detections, 1),
        "recall": matched / max(truths, 1),
        "fmeasure": 2 * matched / max(truths + detections, 1),
    }


class QuadMeasurer:
    """Score regions by the ICDAR 2015 protocol. Counts are summed over all images before dividing."""

    labrig_task = "detection"
    main_metric = "fmeasure"
    higher_is_better: ClassVar = {"precision": True, "recall": True, "fmeasure": True}
    returns_interested = True  # This is one of DB's classes, so a subclass may return `(raw, interested)`.
    breakdown_title = "at other settings (choosing one tunes it on these samples)"
    protocol = "ICDAR 2015: one-to-one matches at IoU above 0.5"

    def validate_measure(self, batch: dict[str, Any], output: Any) -> list[ImageResult]:
        """Match each image's detected regions with its labels. `output` is `(regions, scores)`."""
        matchings = match_batch(batch, output)
        regions, scores = output.candidates if isinstance(output, Detections) else output
        box_thresh = output.box_thresh if isinstance(output, Detections) else None
        ignored_counts = batch.get("newly_ignored", [0] * len(matchings))
        images = zip(matchings, batch["polygons"], batch["ignore_tags"], regions, scores, strict=True)
        return [
            ImageResult(*image, box_thresh, int(count))
            for image, count in zip(images, ignored_counts, strict=True)
        ]

    def gather_measure(self, raws: list[list[ImageResult]], logger: logging.Logger) -> dict[str, float]:
        """Return precision, recall and F-measure over all images, and log what may distort them."""
        images = [image for batch in raws for image in batch]
        counts = count_matches(image.matching for image in images)
        if counts["invalid"]:
            logger.warning(
                f"{counts['invalid']} polygons cross themselves or have no area, and were not scored"
            )
        if count := sum(image.newly_ignored for image in images):
            logger.info(
                f"MakeSegDetectionData marked {count} more regions as ignored, which changes the score"
            )
        if scores_from_counts(counts)["fmeasure"] < NEAR_ZERO:
            logger.warning(explain_low_score(images, counts))
        return scores_from_counts(counts)

    def sample_errors(self, raw: list[ImageResult]) -> list[int] | None:
        """Return each image's number of missed labels plus false detections, to rank the worst images.

        Return None if `raw` is not a list of ImageResults, as when a subclass overrides `validate_measure`.
        """
        if not (isinstance(raw, list) and all(isinstance(image, ImageResult) for image in raw)):
            return None
        return [len(image.matching.missed) + len(image.matching.false_positives) for image in raw]

    def breakdown(self, raws: list[list[ImageResult]]) -> dict[str, dict[str, float]]:
        """Return precision, recall and F-measure at several values of `box_thresh`.

        Choosing a value from this table tunes it on the scored images. The result is empty if the representer
        does not report its `box_thresh`.
        """
        images = [image for batch in raws for image in batch]
        if any(image.box_thresh is None for image in images):
            return {}
        return {
            f"box_thresh {threshold}": scores_from_counts(
                count_matches(image.matching_at(threshold) for image in images)
            )
            for threshold in BREAKDOWN_THRESHOLDS
        }


def explain_low_score(images: list[ImageResult], counts: dict[str, int]) -> str:
    """Return a warning that the F-measure is near zero, with the figures behind it and its likely cause."""
    scores = [float(score) for image in images for score in image.scores]
    box_thresh = images[0].box_thresh or 0
    best_score = max(scores, default=0)
    overlap = max(best_overlap(image.truths, image.ignored, image.candidates) for image in images)
    if not counts["truths"]:
        cause = "There is nothing to find: check the labels with `labrig check --data`."
    elif not scores:
        cause = "The map has no region above `thresh`: the model is barely trained, or the text is too small."
    elif best_score < box_thresh:
        cause = "Every candidate scores under `box_thresh`: train longer, or lower it."
    elif overlap <= 0.5:
        cause = (
            "No candidate fits a truth: train longer, or check `only_resize`, `orientation`, "
            "and the representer's `shrink_ratio` or `grow_ratio`."
        )
    else:
        cause = "A few candidates fit: look at the pictures, with --visualize."
    ignored = sum(int(np.sum(image.ignored)) for image in images)
    return (
        f"the F-measure is near zero. {counts['truths']} truths and {ignored} ignored; "
        f"{len(scores)} candidates, the best scoring {best_score:.2f} against box_thresh {box_thresh}; "
        f"best IoU {overlap:.2f} against 0.5. {cause}"
    )
