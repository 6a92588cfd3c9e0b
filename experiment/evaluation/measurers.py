"""What a measurer declares about its scores: their names, the main one, and which way each is better."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from concern.errors import InputError
from experiment.run.directions import Mode


def is_metric(measurer: Any) -> bool:
    """Return whether the measurer is a torchmetrics-style metric, with `update` and `compute`.

    The only other kind of measurer is one with `gather_measure`.
    """
    return measurer is not None and not hasattr(measurer, "gather_measure")


def main_score(measurer: Any, scores: Mapping[str, float] | None) -> str | None:
    """Return the name of the measurer's main score, which by default selects the `best` checkpoint.

    That is the measurer's `main_metric`, or else the first of `scores`, or "loss" without a measurer. For a
    score that is a list, it is the name of the list's mean. `scores` are those of one loader, or None before
    any validation. In that case the result is None unless the name is known without them.
    """
    if measurer is None:
        return "loss"
    name = getattr(measurer, "main_metric", None)
    if scores is None:
        return name
    name = name or next(iter(scores))
    return f"{name}_mean" if name not in scores and f"{name}_mean" in scores else name


def declares_main_mode(measurer: Any) -> bool:
    """Return whether a user's measurer sets `higher_is_better` to a bool, which applies to its main score."""
    return not is_metric(measurer) and isinstance(getattr(measurer, "higher_is_better", None), bool)


def declared_mode(measurer: Any, name: str, main_name: str | None) -> Mode | None:
    """Return "max" or "min" for the score `name`, from the measurer's `higher_is_better`, or else None.

    That attribute is a dict of bools by score name, or a single bool for the main score, `main_name`. An
    entry for a list of scores, such as `iou`, also covers `iou_mean`, `iou_0` and so on. torchmetrics'
    directions come from `MetricPass` instead.
    """
    declaration = None if is_metric(measurer) else getattr(measurer, "higher_is_better", None)
    if declaration is None:
        return None
    if isinstance(declaration, bool):
        declaration = {main_name: declaration}
    if not (isinstance(declaration, Mapping) and all(type(value) is bool for value in declaration.values())):
        raise InputError(
            "the measurer's `higher_is_better` must be True, False or a dict of those by the scores' names, "
            f"not {declaration!r:.60}"
        )
    for key in (name, re.sub(r"_(mean|[0-9]+)$", "", name)):
        if key in declaration:
            return "max" if declaration[key] else "min"
    return None


def members_of(measurer: Any) -> dict[str, Any]:
    """Return the metrics of a torchmetrics collection by name, or a single metric under its name.

    A metric that is keyed by its class name gets a short name, such as `f1_score` for `MulticlassF1Score`,
    unless two short names would collide.
    """
    if not isinstance(measurer, nn.ModuleDict):
        return {short_name(measurer): measurer}
    collection: Any = measurer
    members = dict(collection.items(keep_base=True))
    short_names = {
        key: short_name(metric) if key == type(metric).__name__ else key for key, metric in members.items()
    }
    if len(set(short_names.values())) < len(short_names):
        return members
    return {short_names[key]: metric for key, metric in members.items()}


def short_name(metric: Any) -> str:
    """Return the name under which a metric is logged: that of a `MulticlassF1Score` is `f1_score`."""
    if is_classwise(metric):
        metric = metric.metric
    name = re.sub(r"^_?(Binary|Multiclass|Multilabel)?(?=[A-Z])", "", type(metric).__name__)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def is_classwise(metric: Any) -> bool:
    """Return whether the metric is torchmetrics' ClasswiseWrapper, which gives a dict of scores by class."""
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(metric, torchmetrics.ClasswiseWrapper)


def tracks_extremes(metric: Any) -> bool:
    """Return whether the metric is torchmetrics' MinMaxMetric, whose `max` and `min` span all validations."""
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(metric, torchmetrics.MinMaxMetric)


def is_confusion_matrix(metric: Any) -> bool:
    """Return whether the metric is one of torchmetrics' confusion matrices."""
    module = sys.modules.get("torchmetrics.classification")
    if module is None:
        return False
    classes = (
        module.BinaryConfusionMatrix,
        module.MulticlassConfusionMatrix,
        module.MultilabelConfusionMatrix,
    )
    return isinstance(metric, classes)
