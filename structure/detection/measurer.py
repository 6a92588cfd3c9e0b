"""Precision, recall and F-measure, and why they are what they are."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from concern.errors import InputError
from structure.detection.icdar import Matching, best_overlap, match, match_all
from structure.detection.representer import Detections

NEAR_ZERO = 0.05
SWEPT = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass
class Judged:
    """One image. The candidates include those that fell under `box_thresh`."""

    matching: Matching
    truths: list[np.ndarray]
    ignored: np.ndarray
    candidates: list[np.ndarray]
    scores: list[float]
    box_thresh: float | None
    newly_ignored: int

    def at(self, box_thresh: float) -> Matching:
        kept = [one for one, score in zip(self.candidates, self.scores, strict=True) if score >= box_thresh]
        return match(self.truths, self.ignored, kept)


def match_batch(batch: dict[str, Any], output: Any) -> list[Matching]:
    if "polygons" not in batch:
        raise InputError("scoring needs `polygons` in the batch; add MakeICDARData to the `processes`")
    if not isinstance(output, tuple | list):
        raise InputError("scoring needs regions, not maps; add `representer: SegDetectorRepresenter`")
    return match_all(batch["polygons"], batch["ignore_tags"], output[0])


def counts_of(matchings: Iterable[Matching]) -> dict[str, int]:
    counts = dict.fromkeys(("matched", "detections", "truths", "invalid"), 0)
    for image in matchings:
        counts["matched"] += len(image.matched)
        counts["detections"] += len(image.matched) + len(image.false)
        counts["truths"] += len(image.matched) + len(image.missed)
        counts["invalid"] += image.invalid
    return counts


def rates(counts: dict[str, int]) -> dict[str, float]:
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
    breakdown_title = "at other settings (choosing one tunes it on these samples)"
    protocol = "ICDAR 2015: one-to-one matches at IoU above 0.5"

    def validate_measure(self, batch: dict[str, Any], output: Any) -> list[Judged]:
        matchings = match_batch(batch, output)
        (regions, scores), box_thresh = (
            (output.candidates, output.box_thresh) if isinstance(output, Detections) else (output, None)
        )
        changed = batch.get("newly_ignored", [0] * len(matchings))
        images = zip(matchings, batch["polygons"], batch["ignore_tags"], regions, scores, strict=True)
        return [Judged(*image, box_thresh, int(count)) for image, count in zip(images, changed, strict=True)]

    def gather_measure(self, raws: list[list[Judged]], logger: logging.Logger) -> dict[str, float]:
        images = [image for batch in raws for image in batch]
        counts = counts_of(image.matching for image in images)
        if counts["invalid"]:
            logger.warning(
                f"{counts['invalid']} polygons cross themselves or have no area, and were not scored"
            )
        if changed := sum(image.newly_ignored for image in images):
            logger.info(
                f"MakeSegDetectionData marked {changed} more regions as ignored, which changes the score"
            )
        if rates(counts)["fmeasure"] < NEAR_ZERO:
            logger.warning(diagnosis(images, counts))
        return rates(counts)

    def sample_errors(self, raw: list[Judged]) -> list[int] | None:
        """The missed and false regions of each image; None for a subclass's raw results of another form."""
        if not (isinstance(raw, list) and all(isinstance(image, Judged) for image in raw)):
            return None
        return [len(image.matching.missed) + len(image.matching.false) for image in raw]

    def breakdown(self, raws: list[list[Judged]]) -> dict[str, dict[str, float]]:
        """The scores at other thresholds. Picking one of these tunes it on the scored images."""
        images = [image for batch in raws for image in batch]
        if any(image.box_thresh is None for image in images):
            return {}
        return {f"box_thresh {one}": rates(counts_of(image.at(one) for image in images)) for one in SWEPT}


def diagnosis(images: list[Judged], counts: dict[str, int]) -> str:
    scores = [float(score) for image in images for score in image.scores]
    box_thresh, best = images[0].box_thresh or 0, max(scores, default=0)
    overlap = max(best_overlap(image.truths, image.ignored, image.candidates) for image in images)
    if not counts["truths"]:
        cause = "There is nothing to find: check the labels with `labrig check --data`."
    elif not scores:
        cause = "The map has no region above `thresh`: the model is barely trained, or the text is too small."
    elif best < box_thresh:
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
        f"{len(scores)} candidates, the best scoring {best:.2f} against box_thresh {box_thresh}; "
        f"best IoU {overlap:.2f} against 0.5. {cause}"
    )
