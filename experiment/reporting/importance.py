"""Judging which settings mattered, by Optuna's PED-ANOVA: how far the best runs' values stand out."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from concern.extras import require
from experiment.reporting.charts import spans_decades
from experiment.run.metrics import is_number

BEST_SHARE = 0.25
FEWEST_RUNS = 8
FEW_VALUES = 5  # Up to this many different numbers, as on a grid, are each treated as a category.


def setting_importances(
    columns: Mapping[str, Sequence[Any]], objectives: Sequence[float]
) -> dict[str, float]:
    """Return how much each setting mattered, by path, as shares that add up to 1, with the largest first.

    Args:
        columns: Each setting's value in every run, as a number or a text.
        objectives: Each run's score, where higher is better.
    """
    optuna = require("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def distribution_of(values: Sequence[Any]) -> Any:
        """Return a continuous distribution for many different numbers, and else one of categories."""
        if len(set(values)) > FEW_VALUES and all(map(is_number, values)):
            low, high = min(values), max(values)
            return optuna.distributions.FloatDistribution(low, high, log=spans_decades(low, high))
        return optuna.distributions.CategoricalDistribution(list(dict.fromkeys(values)))

    distributions = {path: distribution_of(values) for path, values in columns.items()}
    study = optuna.create_study(direction="maximize")
    for index, objective in enumerate(objectives):
        settings = {path: values[index] for path, values in columns.items()}
        study.add_trial(
            optuna.trial.create_trial(params=settings, distributions=distributions, value=objective)
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
