"""Naming the two results of a torchmetrics metric that gives a score together with something else.

Taken as a list of scores, such a pair would get a mean, and that mean would select the `best` checkpoint.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from concern.config.forwarding import is_torchmetrics
from experiment.evaluation.logits import LogitGuard, squash

# This maps the end of a metric's class name to the name of its second result.
SECOND_RESULTS = {
    "RetrievalRecallAtFixedPrecision": "top_k",
    "KendallRankCorrCoef": "p_value",
    "AtFixedPrecision": "threshold",
    "AtFixedRecall": "threshold",
    "AtSensitivity": "threshold",
    "AtSpecificity": "threshold",
}


def name_paired_results(name: str, metric: Any, guards: list[LogitGuard]) -> None:
    """Replace `compute` so that it gives a dict, with the score under `name`, in place of a pair.

    A threshold is given on the scale of the output, although torchmetrics finds it after a sigmoid.
    """
    transformer: Any = getattr(sys.modules.get("torchmetrics.wrappers"), "MetricInputTransformer", ())
    scorer = metric
    while isinstance(scorer, transformer):
        scorer = scorer.wrapped_metric
    kinds = [kind for ending, kind in SECOND_RESULTS.items() if type(scorer).__name__.endswith(ending)]
    if not (kinds and is_torchmetrics(type(scorer))):
        return
    guard = guards[0] if guards else None
    if guard and guard.normalize is torch.sigmoid and scorer.thresholds is None:
        guard.normalize = squash  # A sigmoid's rounding could not be undone.
    compute = metric.compute

    def compute_named() -> Any:
        result = compute()
        if not isinstance(result, tuple):
            return result
        score, second = result
        kind = kinds[0]
        if guard:
            kind, second = threshold_of_output(second, guard)
        if second.numel() > 1:  # A dict gets no mean.
            second = dict(enumerate(second))
        return {name: score, f"{name}_{kind}": second}

    metric.compute = compute_named


def threshold_of_output(threshold: Tensor, guard: LogitGuard) -> tuple[str, Tensor]:
    """Return the name and the value to log for a threshold that a metric found among normalised outputs."""
    threshold = threshold.masked_fill(threshold > 1, torch.nan)  # torchmetrics gives 1e6 if none is found.
    if guard.for_logits is not None:  # The output held probabilities, which were left as they were.
        return "threshold", threshold
    if guard.normalize is squash:
        return "threshold", ((threshold.double() - 0.5) * torch.pi).tan().float()
    if guard.normalize is torch.sigmoid:
        return "threshold", threshold.logit()
    return "softmax_threshold", threshold  # No single logit stands for a value of a softmax.
