"""Keeping the class that a metric's `ignore_index` names out of the means over classes.

torchmetrics leaves out the samples of that class, but still gives the class a score, which is usually 0.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from concern.config.forwarding import is_torchmetrics
from experiment.evaluation.measurers import is_classwise


def leave_out_ignored_class(metric: Any) -> None:
    """Replace `compute` so that the ignored class is in no macro average, and its own score is NaN.

    Inside a wrapper that may reduce the scores of the classes itself, those scores stay as they are.
    """
    library = sys.modules.get("torchmetrics.classification")
    if library is None:
        return
    reported = metric.metric if is_classwise(metric) else metric
    ranking = (library.MulticlassAUROC, library.MulticlassAveragePrecision)
    for part in metric.modules():
        has_class_scores = isinstance(
            part, (library.MulticlassStatScores, library.MulticlassJaccardIndex, *ranking)
        )
        is_only_counts = type(part) is library.MulticlassStatScores
        if not has_class_scores or is_only_counts or not is_torchmetrics(type(part)):
            continue
        if part.ignore_index not in range(part.num_classes or 0):
            continue
        if part.average in ("none", None) and part is reported:
            blank_score(part)
        elif part.average == "macro" and isinstance(part, ranking):
            average_other_scores(part)
        elif part.average == "macro" and isinstance(part, library.MulticlassStatScores):
            forget_false_positives(part)


def blank_score(metric: Any) -> None:
    """Make a metric with a score for each class give NaN for the ignored class."""
    compute = metric.compute
    metric.compute = lambda: fill_class(compute(), metric.ignore_index, torch.nan)


def average_other_scores(metric: Any) -> None:
    """Make a metric give the mean of the scores of the classes that are not ignored."""
    metric.average = "none"
    blank_score(metric)
    compute = metric.compute
    metric.compute = lambda: compute().nanmean()


def forget_false_positives(metric: Any) -> None:
    """Make the ignored class look as if it was never predicted, so that torchmetrics' mean skips it.

    Such a prediction still counts as a false negative of the true class.
    """
    compute = metric.compute

    def compute_without_class() -> Tensor:
        if isinstance(metric.fp, list):  # With `multidim_average: samplewise`, each batch has its counts.
            metric.fp = [fill_class(counts, metric.ignore_index, 0) for counts in metric.fp]
        else:
            metric.fp = fill_class(metric.fp, metric.ignore_index, 0)
        return compute()

    metric.compute = compute_without_class


def fill_class(values: Tensor, index: int, filling: float) -> Tensor:
    """Return a copy of `values`, whose last axis holds the classes, with `filling` for the class `index`."""
    return values.index_fill(-1, torch.tensor(index, device=values.device), filling)
