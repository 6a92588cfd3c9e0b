"""Precision, recall and F-measure."""

import logging
from typing import Any

from concern.errors import InputError
from structure.detection.icdar import Matching, match
from structure.detection.representer import Detections


def match_batch(batch: dict[str, Any], output: Detections) -> list[Matching]:
    if "polygons" not in batch:
        raise InputError("scoring needs `polygons` in the batch; add MakeICDARData to the `processes`")
    if not isinstance(output, tuple | list):
        raise InputError("scoring needs regions, not maps; add `representer: SegDetectorRepresenter`")
    return list(map(match, batch["polygons"], batch["ignore_tags"], output[0]))


class QuadMeasurer:
    """Score regions by the ICDAR 2015 protocol. Counts are summed over all images before dividing."""

    main_metric = "fmeasure"

    def validate_measure(self, batch: dict[str, Any], output: Detections) -> list[Matching]:
        return match_batch(batch, output)

    def gather_measure(self, raws: list[list[Matching]], logger: logging.Logger) -> dict[str, float]:
        images = [image for batch in raws for image in batch]
        matched = sum(len(image.matched) for image in images)
        truths = matched + sum(len(image.missed) for image in images)
        detections = matched + sum(len(image.false) for image in images)
        if invalid := sum(image.invalid for image in images):
            logger.warning(f"{invalid} polygons cross themselves or have no area, and were not scored")
        return {
            "precision": matched / max(detections, 1),
            "recall": matched / max(truths, 1),
            "fmeasure": 2 * matched / max(truths + detections, 1),
        }
