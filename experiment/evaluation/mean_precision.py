"""Keeping the -1 that stands for "no score" out of the means of torchmetrics' MeanAveragePrecision.

pycocotools gives -1 for `map` if `max_detection_thresholds` lacks 100, and for a class without a true object.
"""

import sys
from typing import Any

import torch

COCO_LIMIT = 100  # pycocotools computes `map` for at most this many detections in an image.


def correct_mean_precision(metric: Any) -> None:
    """Correct the scores of each MeanAveragePrecision in `metric`, which may be a wrapper."""
    library = sys.modules.get("torchmetrics.detection.mean_ap")
    if library is None:
        return
    for part in metric.modules():
        if not isinstance(part, library.MeanAveragePrecision):
            continue
        blank_absent_classes(part)
        owner = getattr(part, "_coco_backend", part)  # In torchmetrics 1.6, the metric is its own backend.
        if COCO_LIMIT not in part.max_detection_thresholds and owner.backend == "pycocotools":
            score_at_largest_limit(owner)


def blank_absent_classes(metric: Any) -> None:
    """Replace `compute` so that a class without a true object scores NaN, which no mean takes in."""
    compute = metric.compute

    def compute_with_blanks() -> Any:
        scores = compute()
        if not isinstance(scores, dict):  # A subclass may return one score.
            return scores
        for name, value in scores.items():
            if name.endswith("_per_class") and value.numel() > 1:
                scores[name] = value.masked_fill(value == -1, torch.nan)
        return scores

    metric.compute = compute_with_blanks


def score_at_largest_limit(owner: Any) -> None:
    """Replace the class in the property `owner.cocoeval`, so that `map` has the same limit as `map_50`."""

    base: Any = owner.cocoeval

    class Evaluation(base):
        def summarize(self) -> None:
            super().summarize()
            # The last two axes are the objects' sizes, of which the first is "all", and the sorted limits.
            precisions = self.eval["precision"][..., 0, -1]
            known = precisions[precisions >= 0]  # A class that has no true object has -1.
            if known.size:
                self.stats[0] = known.mean()

    original = type(owner)
    members = {"cocoeval": Evaluation, "__module__": original.__module__}
    owner.__class__ = type(original.__name__, (original,), members)
